"""The classes of the benchmark's five sets, with their sizes in the full downloads."""


def _each(names: str, count: int | None) -> dict[str, int | None]:
    return dict.fromkeys(names.split(), count)


# The split of Ravi and Larochelle 2017.
MINIIMAGENET = {
    "train": _each(
        """
        n01532829 n01558993 n01704323 n01749939 n01770081 n01843383 n01910747 n02074367
        n02089867 n02091831 n02101006 n02105505 n02108089 n02108551 n02108915 n02111277
        n02113712 n02120079 n02165456 n02457408 n02606052 n02687172 n02747177 n02795169
        n02823428 n02966193 n03017168 n03047690 n03062245 n03207743 n03220513 n03337140
        n03347037 n03400231 n03476684 n03527444 n03676483 n03838899 n03854065 n03888605
        n03908618 n03924679 n03998194 n04067472 n04243546 n04251144 n04258138 n04275548
        n04296562 n04389033 n04435653 n04443257 n04509417 n04515003 n04596742 n04604644
        n04612504 n06794110 n07584110 n07697537 n07747607 n09246464 n13054560 n13133613
        """,
        600,
    ),
    "val": _each(
        """
        n01855672 n02091244 n02114548 n02138441 n02174001 n02950826 n02971356 n02981792
        n03075370 n03417042 n03535780 n03584254 n03770439 n03773504 n03980874 n09256479
        """,
        600,
    ),
    "test": _each(
        """
        n01930112 n01981276 n02099601 n02110063 n02110341 n02116738 n02129165 n02219486
        n02443484 n02871525 n03127925 n03146219 n03272010 n03544143 n03775546 n04146614
        n04149813 n04418357 n04522168 n07613480
        """,
        600,
    ),
}

EUROSAT = {
    "AnnualCrop": 3000,
    "Forest": 3000,
    "HerbaceousVegetation": 3000,
    "Highway": 2500,
    "Industrial": 2500,
    "Pasture": 2000,
    "PermanentCrop": 2500,
    "Residential": 3000,
    "River": 2500,
    "SeaLake": 3000,
}

# Copies differ in size and a little in spelling. Two of these names usually hold a space.
CROPDISEASE = _each(
    """
    Apple___Apple_scab Apple___Black_rot Apple___Cedar_apple_rust Apple___healthy
    Blueberry___healthy Cherry___Powdery_mildew Cherry___healthy
    Corn___Cercospora_leaf_spot_Gray_leaf_spot Corn___Common_rust Corn___Northern_Leaf_Blight
    Corn___healthy Grape___Black_rot Grape___Esca_(Black_Measles)
    Grape___Leaf_blight_(Isariopsis_Leaf_Spot) Grape___healthy
    Orange___Haunglongbing_(Citrus_greening) Peach___Bacterial_spot Peach___healthy
    Pepper,_bell___Bacterial_spot Pepper,_bell___healthy
    Potato___Early_blight Potato___Late_blight Potato___healthy Raspberry___healthy
    Soybean___healthy Squash___Powdery_mildew Strawberry___Leaf_scorch Strawberry___healthy
    Tomato___Bacterial_spot Tomato___Early_blight Tomato___Late_blight Tomato___Leaf_Mold
    Tomato___Septoria_leaf_spot Tomato___Spider_mites_Two-spotted_spider_mite Tomato___Target_Spot
    Tomato___Tomato_Yellow_Leaf_Curl_Virus Tomato___Tomato_mosaic_virus Tomato___healthy
    """,
    None,
)

ISIC = {"AKIEC": 327, "BCC": 514, "BKL": 1099, "DF": 115, "MEL": 1113, "NV": 6705, "VASC": 142}

# Images with this finding and no other.
CHESTX = {
    "Atelectasis": 4215,
    "Cardiomegaly": 1093,
    "Effusion": 3955,
    "Infiltration": 9547,
    "Mass": 2139,
    "Nodule": 2705,
    "Pneumothorax": 2194,
}

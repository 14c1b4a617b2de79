"""Figures quoted from "SB-MTL: Score-based Meta Transfer-Learning for Cross-Domain Few-Shot
Learning". None was measured here. They are text, so that each keeps its printed digits.
"""

TARGETS = {"eurosat": "EuroSAT", "cropdisease": "CropDisease", "chestx": "ChestX", "isic": "ISIC"}
SHOTS = (5, 20, 50)
WAYS, QUERIES, ENCODER = 5, 15, "ResNet-10"
# The benchmark's protocol. The paper itself states only the episodes of Tables 3 and 4.
EPISODES, ASYMMETRY_EPISODES, IMAGE_SIZE = 600, 100, 224

TABLE_1 = (
    *("ProtoNet", "ProtoNet+FWT", "MetaOpt", "FT Last1", "TransFT", "SB-MTL"),
    *("TransFT (Aug)", "SB-MTL (Aug)"),
)
TABLE_2 = ("All Embed", "IMS-f", "Linear MTL", "SB-MTL", "Linear MTL (Aug)", "SB-MTL (Aug)")
# Rows that the paper in turn quotes from the BSCD-FSL benchmark.
FROM_BENCHMARK = (*TABLE_1[:5], *TABLE_2[:2])
# The authors' released code groups these rows' queries by their true classes.
GROUPED = ("SB-MTL", "SB-MTL (Aug)")

# Percent, at each of SHOTS.
ACCURACY = {
    "ProtoNet": {
        "eurosat": ("73.29 ± 0.71", "82.27 ± 0.57", "80.48 ± 0.57"),
        "cropdisease": ("79.72 ± 0.67", "88.15 ± 0.51", "90.81 ± 0.43"),
        "chestx": ("24.05 ± 1.01", "28.21 ± 1.15", "29.32 ± 1.12"),
        "isic": ("39.57 ± 0.57", "49.50 ± 0.55", "51.99 ± 0.52"),
    },
    "ProtoNet+FWT": {
        "eurosat": ("67.34 ± 0.76", "75.74 ± 0.70", "78.64 ± 0.57"),
        "cropdisease": ("72.72 ± 0.70", "85.82 ± 0.51", "87.17 ± 0.50"),
        "chestx": ("23.77 ± 0.42", "26.87 ± 0.43", "30.12 ± 0.46"),
        "isic": ("38.87 ± 0.52", "43.78 ± 0.47", "49.84 ± 0.51"),
    },
    "MetaOpt": {
        "eurosat": ("64.44 ± 0.73", "79.19 ± 0.62", "83.62 ± 0.58"),
        "cropdisease": ("68.41 ± 0.73", "82.89 ± 0.54", "91.76 ± 0.38"),
        "chestx": ("22.53 ± 0.91", "25.53 ± 1.02", "29.35 ± 0.99"),
        "isic": ("36.28 ± 0.50", "49.42 ± 0.60", "54.80 ± 0.54"),
    },
    "FT Last1": {
        "eurosat": ("80.45 ± 0.54", "87.92 ± 0.44", "91.41 ± 0.46"),
        "cropdisease": ("88.72 ± 0.53", "95.76 ± 0.65", "97.87 ± 0.48"),
        "chestx": ("25.96 ± 0.46", "31.63 ± 0.49", "37.03 ± 0.50"),
        "isic": ("47.20 ± 0.45", "59.95 ± 0.45", "65.04 ± 0.47"),
    },
    "TransFT": {
        "eurosat": ("81.76 ± 0.48", "87.97 ± 0.42", "92.00 ± 0.56"),
        "cropdisease": ("90.64 ± 0.54", "95.91 ± 0.72", "97.48 ± 0.56"),
        "chestx": ("26.09 ± 0.96", "31.01 ± 0.59", "36.79 ± 0.53"),
        "isic": ("49.68 ± 0.36", "61.09 ± 0.44", "67.20 ± 0.59"),
    },
    "SB-MTL": {
        "eurosat": ("85.93 ± 0.68", "95.18 ± 0.35", "97.73 ± 0.25"),
        "cropdisease": ("95.03 ± 0.42", "99.19 ± 0.14", "99.75 ± 0.08"),
        "chestx": ("25.99 ± 0.50", "33.47 ± 0.54", "38.37 ± 0.56"),
        "isic": ("50.68 ± 0.76", "68.58 ± 0.70", "75.55 ± 0.58"),
    },
    "TransFT (Aug)": {
        "eurosat": ("82.80 ± 0.60", "90.38 ± 0.67", "93.48 ± 0.57"),
        "cropdisease": ("92.51 ± 0.84", "97.33 ± 0.43", "98.40 ± 0.41"),
        "chestx": ("29.23 ± 0.46", "36.25 ± 0.55", "40.69 ± 0.56"),
        "isic": ("51.54 ± 0.64", "62.72 ± 0.62", "69.68 ± 0.59"),
    },
    "SB-MTL (Aug)": {
        "eurosat": ("87.30 ± 0.68", "96.53 ± 0.28", "98.37 ± 0.18"),
        "cropdisease": ("96.01 ± 0.40", "99.61 ± 0.09", "99.85 ± 0.06"),
        "chestx": ("28.08 ± 0.50", "37.70 ± 0.57", "43.04 ± 0.66"),
        "isic": ("53.50 ± 0.79", "70.31 ± 0.72", "78.41 ± 0.66"),
    },
    "All Embed": {
        "eurosat": ("81.29 ± 0.62", "89.90 ± 0.41", "92.76 ± 0.34"),
        "cropdisease": ("90.82 ± 0.48", "96.64 ± 0.25", "98.14 ± 0.16"),
        "chestx": ("26.74 ± 0.42", "32.77 ± 0.47", "38.07 ± 0.50"),
        "isic": ("46.86 ± 0.60", "58.57 ± 0.59", "66.04 ± 0.56"),
    },
    "IMS-f": {
        "eurosat": ("83.56 ± 0.59", "91.22 ± 0.38", "93.85 ± 0.30"),
        "cropdisease": ("90.66 ± 0.48", "97.18 ± 0.24", "98.43 ± 0.16"),
        "chestx": ("25.50 ± 0.45", "31.49 ± 0.47", "36.40 ± 0.50"),
        "isic": ("45.84 ± 0.62", "61.50 ± 0.58", "68.64 ± 0.53"),
    },
    "Linear MTL": {
        "eurosat": ("74.64 ± 0.67", "85.52 ± 0.53", "90.38 ± 0.35"),
        "cropdisease": ("84.65 ± 0.60", "94.40 ± 0.36", "96.89 ± 0.24"),
        "chestx": ("25.20 ± 0.43", "30.62 ± 0.45", "35.82 ± 0.47"),
        "isic": ("46.55 ± 0.61", "59.14 ± 0.61", "65.35 ± 0.59"),
    },
    "Linear MTL (Aug)": {
        "eurosat": ("77.98 ± 0.66", "89.43 ± 0.39", "93.56 ± 0.31"),
        "cropdisease": ("88.84 ± 0.54", "97.11 ± 0.23", "98.83 ± 0.18"),
        "chestx": ("26.84 ± 0.44", "34.62 ± 0.48", "40.23 ± 0.56"),
        "isic": ("48.97 ± 0.65", "62.99 ± 0.60", "70.32 ± 0.57"),
    },
}

# Tables 3 and 4: ψ₀ and ψ₁ times 100, at 5 shots.
ASYMMETRY_SHOTS = 5
ASYMMETRY_TARGETS = ("cropdisease", "eurosat", "isic", "chestx")
ASYMMETRY = {
    "psi0": {
        "Linear MTL (Aug)": ("7.35 ± 0.8", "11.9 ± 0.9", "14.2 ± 0.6", "17.7 ± 0.1"),
        "SB-MTL (Aug)": ("1.19 ± 0.3", "3.77 ± 0.5", "10.4 ± 0.6", "12.6 ± 0.1"),
    },
    "psi1": {
        "Linear MTL (Aug)": ("63.95 ± 2.0", "58.12 ± 2.1", "45.6 ± 1.6", "42.9 ± 1.4"),
        "SB-MTL (Aug)": ("22.35 ± 5.4", "33.55 ± 3.9", "36.5 ± 1.2", "33.1 ± 1.5"),
    },
}


def accuracy(method: str, target: str, shots: int) -> str:
    return ACCURACY[method][target][SHOTS.index(shots)]


def mean_accuracy(method: str, targets: tuple[str, ...], shots: int) -> float:
    means = [float(accuracy(method, target, shots).split()[0]) for target in targets]
    return sum(means) / len(means)

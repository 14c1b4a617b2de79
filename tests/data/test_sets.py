import numpy as np

from sbmtl_jax.data.sets import ImageSet, number_values


def test_values_are_numbered_in_sorted_order():
    indices, values = number_values(["b", "10", "b", "9", "A"])
    assert values == ("10", "9", "A", "b")
    assert indices.tolist() == [3, 0, 3, 1, 2]
    assert indices.dtype == np.int32


def test_a_sets_length_is_its_number_of_images():
    labels, classes = number_values(["a", "b", "a"])
    assert len(ImageSet([b"", b"", b""], labels, classes, ["1", "2", "3"])) == 3

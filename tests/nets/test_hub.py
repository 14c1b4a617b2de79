from tests import tiny


def test_no_network_and_no_copy_is_one_clear_sentence(tmp_path):
    process = tiny.start(
        "evaluate", "--data=digits", HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path)
    )
    _, errors = tiny.finish(process, status=2)
    assert "timm/resnet18.a1_in1k is not on this machine" in errors and "Traceback" not in errors

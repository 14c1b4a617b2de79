import pytest

from sbmtl_jax.labelling.server import make_app

OWN = {"Origin": "http://localhost"}
MARK = {"labels": {"0": "cat"}, "audit": False, "tab": "t"}


@pytest.fixture
def app(start):
    return make_app(start())


def test_only_the_page_itself_is_answered(app):
    client, root, session = app.test_client(), f"/{app.config['TOKEN']}", app.config["SESSION"]
    refused = [
        client.get("/"),
        client.get("/wrong/state"),
        client.get("/static/app.js"),
        client.get(f"{root}/state", headers={"Host": "localhost.example"}),
        client.get(f"{root}/state", headers={"Origin": "http://localhost:81"}),
        client.post(f"{root}/mark", json=MARK),
        client.post(f"{root}/mark", json=MARK, headers={"Origin": "null"}),
    ]
    assert {x.status_code for x in refused} == {403} and not session.ledger.marks
    assert not any(app.config["TOKEN"] in x.text for x in refused)
    tunnel = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
    assert client.post(f"{root}/mark", json=MARK, headers=tunnel).status_code == 200
    assert client.get(f"{root}/state").json["labelled"] == 1


def test_the_ticket_works_once(app):
    client, ticket = app.test_client(), f"/{app.config['TICKET']}"
    assert client.get(ticket).location == f"/{app.config['TOKEN']}/"
    assert client.get(ticket).status_code == 403


def test_only_pictures_of_the_folder_are_served_and_bad_requests_change_nothing(app):
    client, root = app.test_client(), f"/{app.config['TOKEN']}"
    assert client.get(f"{root}/picture/small/0").mimetype == "image/jpeg"
    for path in ("picture/small/60", "static/../server.py", "images/like?row=-1", "images/like"):
        assert client.get(f"{root}/{path}").status_code in (400, 404)
    for labels in ({"0": "cat", "60": "cat"}, {"-1": "cat"}, {"0": 7}, []):
        response = client.post(f"{root}/mark", json=MARK | {"labels": labels}, headers=OWN)
        assert response.status_code == 400
    assert not app.config["SESSION"].ledger.marks

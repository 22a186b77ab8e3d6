import base64
import io
import json
import random

import PIL.Image
import pytest
from loopback import Raw, calls
from postgres import in_journal

from tightrein import Agent, Budget, ConfigError, RunConflict, RunFailed, image, tool


def png(seed, side=300):
    data = io.BytesIO()
    PIL.Image.frombytes("RGB", (side, side), random.Random(seed).randbytes(side * side * 3)).save(data, "PNG")
    return data.getvalue()


def copies(request, data):
    return json.dumps(request).count(base64.b64encode(data).decode())


def test_an_image_is_stored_once_and_sent_again_after_a_resume_and_in_later_turns(serve, folder):
    photo, scan = png(1), png(2)
    (folder / "photo.png").write_bytes(photo)
    look = tool(lambda: {"page": 1, "scans": [image(scan), image(photo)]}, name="look", effect="write")
    server = serve([calls("look"), "A dent.", "Yes."])
    agent = Agent(server.model(), tools=[look])
    agent.run(["What is wrong?", image("photo.png")], id="t", session="s").pending[0].approve()
    assert agent.resume("t").steps[0].calls[0].result == '{"page":1,"scans":["[image 1]","[image 2]"]}'
    agent.run("Sure?", session="s")
    assert [(copies(each, photo), copies(each, scan)) for each in server.requests] == [(1, 0), (2, 1), (2, 1)]
    assert sorted(data for (data,) in in_journal("SELECT data FROM images")) == sorted([photo, scan])
    assert in_journal("SELECT sum(length(body)) FROM entries")[0][0] < 10_000
    with pytest.raises(RunConflict, match="other images"):
        agent.run(["What is wrong?", image(scan)], id="t", session="s")


def test_an_image_counts_in_the_reservation_by_its_size_and_not_its_bytes(serve):
    server = serve(lambda _: "A dent.")
    agent, photo = Agent(server.model()), image(png(1, side=1000))
    assert agent.run("What is wrong?", budget=Budget(tokens=1000)).status == "done"
    assert agent.run(["What is wrong?", photo], budget=Budget(tokens=1000)).reason == "tokens"
    assert not any(copies(request, photo.data) for request in server.requests)
    assert agent.run(["What is wrong?", photo], budget=Budget(tokens=100_000)).status == "done"


@pytest.mark.parametrize(
    ("source", "message"),
    [(b"%PDF-1.7", "not a PNG"), ("none.png", "none.png cannot be read"), (bytes(21 << 20), "20 MB")],
    ids=["format", "missing", "large"],
)
def test_what_is_not_a_usable_picture_is_named(source, message):
    with pytest.raises(ConfigError, match=message):
        image(source)


def test_a_picture_that_the_model_refused_does_not_break_the_session(serve):
    refusal = Raw(400, {"error": {"message": "unknown variant `image_url`"}})
    agent = Agent(serve(lambda request: refusal if "image_url" in str(request) else "Fine.").model())
    with pytest.raises(RunFailed, match="image_url"):
        agent.run(["Look.", image(png(1, side=8))], session="s")
    assert agent.run("Never mind.", session="s").output == "Fine."

"""No image or file ruins a thread."""

import base64
import json
import re
import struct
import threading
import zlib
from io import BytesIO

import PIL.Image
import pytest

import perdure
from perdure import Agent, File, Image, Router, tool
from perdure.infrastructure.providers import images
from perdure.infrastructure.providers.transcript import Transcript
from perdure.kernel.core.errors import ModelError
from perdure.serving.cli import timeline
from tests.providers.pictures import noise, picture
from tests.providers.wires import CHAT, MESSAGES, Call, ask, model_for, user
from tests.support.model_server import Status
from tests.support.waiting import logged

RED, BLUE, GREEN = (Image(picture(color=color), "image/png") for color in ("red", "blue", "green"))
GOOD, BAD = (File(f"%PDF-1.7 {name}".encode(), "application/pdf", f"{name}.pdf") for name in ("good", "bad"))
NO_IMAGES = Status(500, {"error": {"message": "image input is not supported", "type": "server_error"}})
TOO_MANY_PAGES = Status(400, {"error": {"message": "A maximum of 100 PDF pages may be provided."}})
ATTACHED = re.compile(r'(?:"media_type": "|data:)([\w/]+)(?:", "data": "|;base64,)([^"]+)')


def attached(body) -> list[tuple[str, bytes]]:
    return [(kind, base64.b64decode(data)) for kind, data in ATTACHED.findall(json.dumps(body))]


def holds(body, block) -> bool:
    return (block.media_type, block.data) in attached(body)


def opened(body) -> list:
    """The images that were sent, each of which must be what its media type says."""
    found = [(kind, PIL.Image.open(BytesIO(data))) for kind, data in attached(body)]
    assert all(kind == PIL.Image.MIME[image.format] for kind, image in found)
    return [image for _, image in found]


async def turn(rt, said, agent="a") -> list[dict]:
    """Run a turn, and return what it recorded as left out."""
    run = await rt.start(agent, said, thread="t")
    await run.result()
    assert not await logged(run, "model.retrying")
    return [each for event in await logged(run, "model.completed") for each in event.data.get("left_out", ())]


async def shown(server, *blocks, wire=MESSAGES):
    """The request for a message of these blocks, and the reasons for what was left out."""
    server.answer(wire.reply("Fine"))
    async with perdure.connect("memory://", agents=[Agent("a", model=model_for(wire, server))]) as rt:
        left_out = await turn(rt, ["Look", *blocks])
    return server.last, [each["reason"] for each in left_out]


async def test_a_tall_screenshot_is_scaled_and_the_log_keeps_the_original(wire, server, model):
    tall = Image(picture((100, 10_000)), "image/png")

    async def screenshot() -> Image:
        return tall

    server.answer(wire.reply("", Call("screenshot", "{}")), wire.reply("Fine"))
    async with perdure.connect("memory://", agents=[Agent("a", model=model, tools=[screenshot])]) as rt:
        assert await turn(rt, "Go") == []
        assert (await rt.history("a", "t"))[2].blocks[0].content == (tall,)
    assert [image.size for image in opened(server.last)] == [(80, 8000)]
    assert "scaled from 100x10000 to 80x8000" in json.dumps(server.last)
    wire.check(server.last)


async def test_the_bytes_outrank_the_media_type(server):
    jpeg = picture(kind="JPEG")
    blocks = (
        Image(jpeg, "image/png"),
        File(RED.data, "application/octet-stream"),
        Image(GOOD.data, "image/png"),
    )
    body, _ = await shown(server, *blocks)
    assert attached(body) == [("image/jpeg", jpeg), ("image/png", RED.data), ("application/pdf", GOOD.data)]


async def test_a_phones_photo_is_turned_upright(server):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    second = {"save_all": True, "append_images": [PIL.Image.new("RGB", (2, 2))]}
    photos = picture(kind="JPEG", exif=exif), picture(kind="MPO", exif=exif, **second)
    body, _ = await shown(server, *(Image(each, "image/jpeg") for each in photos))
    assert [(image.size, dict(image.getexif())) for image in opened(body)] == [((4, 8), {})] * 2


async def test_unusual_images_become_usual_ones(server):
    frames = {"save_all": True, "append_images": [PIL.Image.new("RGB", (8, 4), "blue")]}
    scan = PIL.Image.new("I;16", (8, 4), 4000)
    scan.putpixel((0, 0), 1000)
    scan.save(file := BytesIO(), "TIFF")
    files = [
        *(picture(kind=kind) for kind in ("BMP", "TIFF", "AVIF")),
        picture(kind="GIF", **frames),
        picture(kind="JPEG", mode="CMYK", color=(0, 255, 255, 0)),
    ]
    body, reasons = await shown(server, *(Image(each, "image/x") for each in [*files, file.getvalue()]))
    *reds, grey = opened(body)
    assert not reasons and len(reds) == len(files)
    for image in reds:
        assert image.format in ("PNG", "JPEG") and not getattr(image, "is_animated", False)
        assert image.getpixel((0, 0))[:3] == pytest.approx((255, 0, 0), abs=4)
    assert grey.getpixel((0, 0)) == pytest.approx((64, 64, 64), abs=1)


def claiming(width, height) -> bytes:
    """A PNG whose header gives this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + RED.data[24:29]
    return RED.data[:12] + header + struct.pack(">I", zlib.crc32(header)) + RED.data[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
async def test_damaged_images_and_bombs_are_left_out_and_the_rest_is_sent(server):
    cut = noise(64, "JPEG")[:1000]
    bombs = [claiming(side, side) for side in (8_100, 10_000, 100_000)]
    blocks = [Image(each, "image/png") for each in (cut, b"\x89PNG\0", b"", *bombs)]
    body, reasons = await shown(server, *blocks, RED)
    assert reasons == [*["the image is damaged"] * 2, "it is empty", *["it has over 64,000,000 pixels"] * 3]
    assert attached(body) == [("image/png", RED.data)]
    assert json.dumps(body).count("is left out") == 6


@pytest.mark.slow
async def test_heavy_images_fit_one_by_one_and_together(server):
    heavy = Image(noise(1200, compress_level=0), "image/png")
    assert len(heavy.data) > 4_000_000
    body, reasons = await shown(server, heavy)
    assert not reasons and len(attached(body)[0][1]) < 3_750_000
    photo = Image(noise(1300, "JPEG", quality=100, subsampling=2), "image/jpeg")
    server.answer(MESSAGES.reply("Fine"))
    await ask(model_for(MESSAGES, server), user(*[photo] * 9))
    assert len(photo.data) * 9 > 15_000_000
    assert len(attached(server.last)) == 9 and len(server.requests[-1].raw) < 20_000_000


async def test_many_images_get_smaller_and_then_the_oldest_go(server):
    server.judge = lambda body: MESSAGES.reply("Fine")
    wide = Image(picture((3000, 3)), "image/png")
    async with perdure.connect("memory://", agents=[Agent("a", model=model_for(MESSAGES, server))]) as rt:
        await turn(rt, [wide, *[RED] * 19])
        assert opened(server.last)[0].width == 3000
        await turn(rt, [RED])
        assert opened(server.last)[0].width == 2000
        assert len(await turn(rt, [*[RED] * 79, BLUE])) == 21
        assert len(attached(server.last)) == 80 and holds(server.last, BLUE)
        assert await turn(rt, [GREEN]) == []
        assert len(attached(server.last)) == 81


async def test_only_what_is_refused_is_left_out_and_no_later_turn_meets_the_refusal(wire, server, tmp_path):
    def judge(body):
        wire.check(body)
        return TOO_MANY_PAGES if holds(body, BAD) else wire.reply("Fine")

    server.judge = judge
    url = f"sqlite:///{tmp_path}/agents.db"
    async with perdure.connect(url, agents=[Agent("a", model=model_for(wire, server))]) as rt:
        run = await rt.start("a", ["Look", GOOD, BAD, RED], thread="t")
        assert await run.result() == "Fine"
        [reply] = await logged(run, "model.completed")
        accepted = sum(not holds(each.body, BAD) for each in server.requests)
        assert (await run.state()).usage.input_tokens == 100 * accepted
    [left_out] = reply.data["left_out"]
    assert "100 PDF pages" in left_out["error"]
    assert "bad.pdf (application/pdf) of 12 bytes is left out" in timeline.describe(reply.kind, reply.data)

    server.requests.clear()
    async with perdure.connect(url, agents=[Agent("a", model=model_for(wire, server))]) as rt:
        assert await turn(rt, "And now?") == []
    [request] = server.requests
    assert holds(request.body, GOOD) and holds(request.body, RED)
    assert b"bad.pdf (application/pdf) of 12 bytes is left out: the model refused it" in request.raw


async def test_a_500_for_an_image_is_no_outage_and_another_model_still_gets_the_image(server):
    server.judge = lambda body: (
        NO_IMAGES if body["model"] == "text" and attached(body) else CHAT.reply("Fine")
    )
    tiers = [model_for(CHAT, server, name) for name in ("text", "vision")]
    router = Router(tiers, score=lambda request: "closely" in request.messages[-1].text)
    async with perdure.connect("memory://", agents=[Agent("a", model=router)]) as rt:
        assert await turn(rt, ["Look closely", RED]) == []
        assert len(await turn(rt, ["Look", BLUE])) == 2
        assert await turn(rt, "Look closely") == []
    assert holds(server.last, RED) and holds(server.last, BLUE)


async def test_a_model_that_takes_one_image_gets_the_newest_even_if_it_was_left_out_before(server):
    refusal = Status(400, {"error": {"message": "At most 1 image(s) may be provided in one request."}})
    server.judge = lambda body: refusal if len(attached(body)) > 1 else CHAT.reply("Fine")
    async with perdure.connect("memory://", agents=[Agent("a", model=model_for(CHAT, server))]) as rt:
        for image in (RED, BLUE, RED):
            await turn(rt, ["Look", image])
            assert attached(server.last) == [("image/png", image.data)]


async def test_a_server_that_takes_images_only_from_users_still_gets_those(server):
    async def screenshot() -> Image:
        return BLUE

    def judge(body):
        results = [part for each in body["messages"] for part in each["content"] if "tool_use_id" in part]
        if attached(results):
            return Status(400, {"error": {"message": "Invalid content."}})
        return MESSAGES.reply("Fine") if results else MESSAGES.reply("", Call("screenshot", "{}"))

    server.judge = judge
    agent = Agent("a", model=model_for(MESSAGES, server), tools=[screenshot])
    async with perdure.connect("memory://", agents=[agent]) as rt:
        assert len(await turn(rt, ["Look", RED])) == 1
    assert attached(server.last) == [("image/png", RED.data)]


@pytest.mark.parametrize("refused_for", ["everything", "the instructions"])
async def test_no_attachment_is_blamed_for_another_refusal(server, refused_for):
    refusal = Status(400, {"error": {"message": "Unknown field"}})
    server.judge = lambda body: (
        refusal if refused_for == "everything" or "system" in body else MESSAGES.reply("OK")
    )
    agent = Agent("a", model=model_for(MESSAGES, server), instructions="Be brief.")
    async with perdure.connect("memory://", agents=[agent]) as rt:
        with pytest.raises(perdure.RunFailed, match="Unknown field"):
            await turn(rt, ["Look", RED, GOOD])
        assert len(server.requests) <= 3
        server.judge = lambda body: MESSAGES.reply("Fine")
        assert await turn(rt, "Again") == []
    assert holds(server.last, RED) and holds(server.last, GOOD)


async def test_an_outage_during_a_probe_blames_nothing(server, wire, model):
    server.answer(TOO_MANY_PAGES, wire.reply("OK"), Status(503))
    with pytest.raises(ModelError) as caught:
        await ask(model, user(GOOD))
    assert caught.value.code == "model_unavailable"


async def test_later_steps_neither_fit_nor_clean_the_thread_again(wire, server, model, monkeypatch):
    fitted_in, cleaned = [], []
    fit, add = images.fit, Transcript._add
    monkeypatch.setattr(images, "fit", lambda *given: fitted_in.append(threading.get_ident()) or fit(*given))
    monkeypatch.setattr(Transcript, "_add", lambda *given, **more: cleaned.append(1) or add(*given, **more))
    counts = []

    @tool(effect="read")
    async def step() -> str:
        counts.append(len(cleaned))
        return "Go on."

    def judge(body):
        if holds(body, BAD):
            return TOO_MANY_PAGES
        return (
            wire.reply("", Call("step", "{}")) if wire.tools(body) and len(counts) < 5 else wire.reply("OK")
        )

    server.judge = judge
    async with perdure.connect("memory://", agents=[Agent("a", model=model, tools=[step])]) as rt:
        assert len(await turn(rt, ["Look", Image(picture((9000, 9)), "image/png"), BAD])) == 1
    assert len(fitted_in) == 1 and fitted_in != [threading.get_ident()]
    assert [count - counts[0] for count in counts] == [0, 2, 4, 6, 8]  # a reply and its result


async def test_a_pdf_that_is_too_large_by_itself_is_left_out_and_a_small_one_stays(server):
    huge = File(b"%PDF-1.4\n" + b"x" * 30_000, "application/pdf", "huge.pdf")
    too_large = Status(413, {"error": {"type": "request_too_large", "message": "Too large"}})
    server.judge = lambda body: too_large if len(json.dumps(body)) > 30_000 else MESSAGES.reply("Fine")
    async with perdure.connect("memory://", agents=[Agent("a", model=model_for(MESSAGES, server))]) as rt:
        assert len(await turn(rt, [huge, GOOD])) == 1
        assert attached(server.last) == [("application/pdf", GOOD.data)]
        assert "too large for the model" in json.dumps(server.last)
        before = len(server.requests)
        await turn(rt, "And now?")
        assert len(server.requests) == before + 1

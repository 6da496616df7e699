"""A real model behind a real server, through every wire format."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import perdure
from perdure import Agent, File, Image, tool
from perdure.kernel.llm.client import GenerationOptions, StopReason
from perdure.testing import ScriptedModel, call
from tests.providers.pictures import picture
from tests.providers.wires import CHAT, model_for, pydantic_ai_model
from tests.support.local_model import local_model
from tests.support.waiting import logged

pytestmark = [
    pytest.mark.skipif(os.environ.get("PERDURE_TEST_ALL") != "1", reason="needs PERDURE_TEST_ALL=1"),
    pytest.mark.xdist_group("local_model"),
    # The first use installs the server and downloads the model.
    pytest.mark.timeout(900),
]

SKIES = {"Oslo": "snowy", "Rome": "sunny", "Paris": "foggy"}
EXAMPLES = ("Oslo", "Rome")


@pytest.fixture(scope="module")
def llama():
    with local_model() as server:
        yield server


async def test_a_real_model_calls_a_tool_and_answers_from_its_result(wire, llama, tmp_path):
    await forecast(model_for(wire, llama, llama.model), tmp_path)


async def test_a_real_model_calls_a_tool_through_pydantic_ai(llama, tmp_path):
    await forecast(pydantic_ai_model(CHAT, llama, llama.model), tmp_path)


async def forecast(real_model, tmp_path):
    url, asked = f"sqlite:///{tmp_path}/agents.db", []

    @tool(effect="read")
    async def get_weather(city: str) -> str:
        """Look the weather up."""
        asked.append(city)
        return SKIES[city]

    def forecaster(model) -> Agent:
        options = GenerationOptions(max_tokens=60)
        return Agent(
            "forecaster", model=model, instructions="Be brief.", tools=[get_weather], options=options
        )

    # A model this small calls a tool only after it has seen that done.
    script = [step for c in EXAMPLES for step in (call("get_weather", city=c), f"It is {SKIES[c]} in {c}.")]
    async with perdure.connect(url, agents=[forecaster(ScriptedModel(script))]) as rt:
        for city in EXAMPLES:
            await rt.run("forecaster", f"What is the weather in {city}?", thread="ann")

    async with perdure.connect(url, agents=[forecaster(real_model)]) as rt:
        run = await rt.start("forecaster", "What is the weather in Paris?", thread="ann")
        assert "foggy" in await run.result()
        usage = (await run.state()).usage
    assert asked == [*EXAMPLES, "Paris"]
    assert usage.output_tokens > 0 and usage.input_tokens > usage.cache_read_tokens > 0


async def test_a_text_model_answers_a_thread_with_an_image_and_a_pdf(wire, llama):
    class Short(perdure.Middleware):
        """A model this small may ramble until it is cut off, which is no concern here."""

        async def model(self, ctx, request, call):
            return replace(await call(request), stop=StopReason.END)

    model = model_for(wire, llama, llama.model)
    agent = Agent("a", model=model, options=GenerationOptions(max_tokens=5), middleware=[Short()])
    attached = [Image(picture(), "image/png"), File(b"%PDF-1.4\n%%EOF", "application/pdf", "a.pdf")]
    left_out = []
    async with perdure.connect("memory://", agents=[agent]) as rt:
        for said in (["Say hello.", *attached], "Say hello again."):
            run = await rt.start(agent, said, thread="t")
            assert await run.result()
            assert not [
                each for each in await logged(run, "model.retrying") if "HTTP" in each.data["message"]
            ]
            left_out.append((await logged(run, "model.completed"))[0].data.get("left_out", []))
    assert any("image/png" in each["attachment"] for each in left_out[0])
    assert not left_out[1]


def test_perdure_run_prints_a_real_models_answer(llama, tmp_path):
    (tmp_path / "app.py").write_text(
        "from perdure import Agent\n"
        f"agent = Agent('geographer', model='openai-compatible:{llama.model}', instructions='Be brief.')\n"
    )
    done = subprocess.run(
        [Path(sys.executable).with_name("perdure"), "run", "app.py", "What is the capital of France?"],
        cwd=tmp_path,
        env=os.environ
        | {"OPENAI_COMPATIBLE_BASE_URL": f"{llama.url}/v1", "PERDURE_URL": "sqlite:///agents.db"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "Paris" in done.stdout

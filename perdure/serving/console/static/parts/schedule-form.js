// The dialogs that add a schedule and edit one.
import { call, items } from "../lib/api.js";
import { fill, h, uniqueId } from "../lib/dom.js";
import { isSame } from "../lib/schema.js";
import { dialog } from "./dialog.js";
import { schemaForm } from "./form.js";
import { inputForm } from "./input-form.js";

const TIMES = {
  type: "object",
  required: ["cron", "tz", "overlap", "catch_up"],
  properties: {
    cron: {
      type: "string",
      title: "When",
      description: "A cron line: minute, hour, day, month, weekday. 0 9 * * 1-5 is 09:00 on working days.",
    },
    tz: { type: "string", title: "Time zone", default: "UTC", description: "Such as Europe/Paris." },
    overlap: {
      enum: ["skip", "queue", "allow"],
      default: "skip",
      title: "If the last run is unfinished",
      description: "Skip this time, queue behind that run, or allow both at once.",
    },
    catch_up: { type: "boolean", default: false, title: "Make up for every missed time" },
  },
};

export async function addSchedule() {
  const agents = await items("agents.list");
  if (!agents.length) throw new Error("There is no agent to schedule. Start a worker that has one.");
  const name = schemaForm({ type: "string" }, { label: "Name" });
  const times = schemaForm(TIMES);
  const chooser = h("select", { id: uniqueId(), onchange: drawInput },
    agents.map((agent) => h("option", null, agent.name)));
  const inputBox = h("div");
  let input;

  function drawInput() {
    input = inputForm(agents[chooser.selectedIndex]);
    fill(inputBox, input.node);
  }

  function submit() {
    const schedule = { name: name.read(), agent: chooser.value, input: input.read(), ...times.read() };
    return call("schedules.set", { ...schedule, replace: false });
  }

  drawInput();
  const agent = h("div.field", null, h("label", { for: chooser.id }, "Agent"), chooser);
  const body = [name.node, agent, inputBox, times.node];
  await dialog({ title: "Add a schedule", body, verb: "Add", submit });
}

export async function editSchedule(schedule) {
  const { name, cron, tz, overlap, catch_up } = schedule;
  const agent = (await items("agents.list")).find((each) => each.name === schedule.agent);
  const input = inputForm(agent ?? { takes_input: true }, schedule.input);
  const times = schemaForm(TIMES, { value: { cron, tz, overlap, catch_up } });
  // A form fills in defaults, so only typing shows whether the input is meant to change.
  let isTouched = false;
  input.node.addEventListener("input", () => (isTouched = true));

  function submit() {
    const edited = isTouched ? input.read() : schedule.input;
    const changes = isSame(edited, schedule.input) ? {} : { input: edited };
    return call("schedules.edit", { name, ...changes, ...times.read() });
  }

  const about = h("p.muted", null, `It starts ${schedule.agent}, as ${schedule.caller}.`);
  await dialog({ title: `Edit ${name}`, body: [about, input.node, times.node], verb: "Save", submit });
}

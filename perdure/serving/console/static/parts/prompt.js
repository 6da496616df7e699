// Shows exactly what a model was sent at one step.
import { call } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { plural, text, wordsFor } from "../lib/format.js";
import { dialog } from "./dialog.js";
import { valueView } from "./value.js";
import { notice } from "./widgets.js";

const ROLES = { user: "User", assistant: "Model", tool: "Tool" };

const exact = (words) => h("pre", { tabindex: 0, dir: "auto" }, words);
const part = (title, ...content) => h("section.prompt-part", null, h("h3", null, title), content);
const folded = (title, ...content) => h("details.prompt-part", null, h("summary", null, title), content);

function blockInWords(block) {
  if (block.type === "tool_use") return `Calls ${block.name} with ${text(block.arguments ?? block.raw)}`;
  if (block.type === "tool_result") {
    const outcome = block.is_error ? "Error" : "Result";
    return `${outcome} of ${block.name}: ${block.content.map(blockInWords).join("\n")}`;
  }
  return wordsFor(block) ?? text(block);
}

export async function showPrompt(id, step) {
  const sent = await call("runs.prompt", { id, step });
  const options = Object.entries(sent.options).filter(([, value]) => value != null);
  const body = h("div.stack.sent-prompt", null,
    sent.left_out.map((each) => notice(`${each.attachment} was left out: ${each.reason}.`, "warn")),
    sent.system && part("Instructions", exact(sent.system)),
    sent.messages.map(({ role, blocks }) => part(ROLES[role], blocks.map(blockInWords).map(exact))),
    sent.tools.length > 0 && folded(plural(sent.tools.length, "tool"), exact(text(sent.tools))),
    sent.output_schema && folded("Schema of the output", exact(text(sent.output_schema))),
    options.length > 0 && folded("Options", valueView(Object.fromEntries(options))));
  await dialog({ title: `What the model was sent at step ${step}`, body });
}

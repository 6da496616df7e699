// What an operator can do to one run. Each gives a promise, which settles when it is done or given up.
import { call, callForText } from "../lib/api.js";
import { download, h } from "../lib/dom.js";
import { newId } from "../lib/ids.js";
import { dialog } from "./dialog.js";
import { toast } from "./feedback.js";
import { schemaForm } from "./form.js";
import { link } from "./widgets.js";

const explained = (words, ...more) => [h("p.muted", null, words), ...more];

export const CANCELLING = "Children stop too. What has been done stays done.";

export const reasonForm = () =>
  schemaForm({ type: "object", properties: { reason: { type: "string", title: "Reason, if any" } } });

export function cancel(id) {
  const form = reasonForm();
  return dialog({
    title: "Cancel this run?",
    body: explained(CANCELLING, form.node),
    verb: "Cancel the run",
    submit: () => call("runs.cancel", { id, ...form.read() }),
  });
}

const ANY_VALUE = { nullable: true, description: 'Text, a number, or JSON such as {"paid": true}.' };

/** `awaited` is the data of the `signal.awaited`. */
export async function sendSignal(id, { name, schema }) {
  const isTyped = Object.keys(schema ?? {}).length > 0 && schema.type !== "null";
  const form = schemaForm(isTyped ? schema : ANY_VALUE);
  const signalId = newId();
  const isSent = await dialog({
    title: `Send the signal ${name}`,
    body: form.node,
    verb: "Send",
    submit: () => call("runs.signal", { id, name, signal_id: signalId, value: form.read() }),
  });
  if (isSent) toast("The signal is sent.");
}

/** `to` is the number of the first event that is not kept. */
export async function rewind(id, to, title) {
  const rewindId = `run_${newId()}`;
  const isMade = await dialog({
    title: `Rewind to before “${title}”?`,
    body: explained(
      "A new run keeps what had finished before this step, and goes on from there with today's code. " +
      "Nothing is undone, and no call that has taken effect is made again without an approval."),
    verb: "Rewind",
    submit: () => call("runs.rewind", { id, to, rewind_id: rewindId }),
  });
  if (isMade) location.hash = link("run", { id: rewindId });
}

export async function saveAsTestCase(id) {
  const recording = await callForText("runs.record", { id });
  download(new Blob([recording], { type: "application/json" }), `${id.replace(/[^\w.-]/g, "_")}.json`);
  toast("Saved. Put the file in your folder of cases, for perdure eval.");
}

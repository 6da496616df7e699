// What an operator can do to one run. Each gives a promise, which settles when it is done or given up.
import { call, callForText } from "../lib/api.js";
import { download, h } from "../lib/dom.js";
import { newId } from "../lib/ids.js";
import { pause } from "../lib/watch.js";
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

/** A worker needs a moment to check a signal. With none, or under a pause, it would be hours. */
const VERDICT_WITHIN_MS = 8000;

/** The event in which the wait with this key takes or skips a signal, among those after the first `seen`. */
async function verdict(tree, key, seen) {
  const isVerdict = ({ kind, data }) => data.key === key && /^signal\.(received|skipped)$/.test(kind);
  const timeUp = AbortSignal.timeout(VERDICT_WITHIN_MS);
  for (; !timeUp.aborted; await pause(200, timeUp)) {
    const found = (await tree.events()).slice(seen).find(isVerdict);
    if (found) return found;
  }
}

/**
 * The second parameter is the data of the `signal.awaited`. Only the run's worker has the type, with its
 * validators, so the form stays open until the run has taken the value.
 */
export async function sendSignal(tree, { key, name, schema }) {
  const isTyped = Object.keys(schema ?? {}).length > 0 && schema.type !== "null";
  const form = schemaForm(isTyped ? schema : ANY_VALUE);
  /** It is kept through an error, so that pressing Send again cannot deliver a second signal. */
  let attempt = null;

  async function submit() {
    const value = form.read();
    attempt ??= { id: newId(), seen: (await tree.events()).length };
    await call("runs.signal", { id: tree.id, name, signal_id: attempt.id, value });
    const event = await verdict(tree, key, attempt.seen);
    if (event?.kind === "signal.received") return toast("The run has received the signal.");
    if (!event) return toast("The signal is stored, but not yet checked. Watch the timeline.", "warn");
    attempt = null;
    throw new Error(`The run has refused it, and still waits. ${event.data.message ?? "Check the value."}`);
  }

  await dialog({ title: `Send the signal ${name}`, body: form.node, verb: "Send", submit });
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

// Resumes or cancels many runs. Exactly those that the dialog has named are taken, and no later match.
import { call } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { plural } from "../lib/format.js";
import { dialog } from "./dialog.js";
import { toast } from "./feedback.js";
import { CANCELLING, reasonForm } from "./run-actions.js";

/** Each resumed run is likely to call a model, whose provider may only just have come back. */
const GAP_MS = 100;
/** The most runs that pass a filter which one dialog takes. */
const MAX_RUNS = 1000;

export const RESUME = {
  name: "Resume",
  past: "resumed",
  method: "runs.resume",
  statuses: ["failed", "blocked"],
  consequence: "Each goes on from where it stopped.",
};

export const CANCEL = {
  name: "Cancel",
  past: "cancelled",
  method: "runs.cancel",
  statuses: ["queued", "running", "waiting", "blocked"],
  consequence: CANCELLING,
};

/** `rows` are pairs of a run's id and a remark. */
const listOf = (label, rows) =>
  h("ul.named-runs", { tabindex: 0, "aria-label": label }, rows.map(([id, remark]) =>
    h("li", null, h("code.text", null, id), remark && h("span.muted.text", null, ` ${remark}`))));

/** `taken` and `skipped` are pairs of a run's id and a remark. Gives whether the person went ahead. */
async function apply(verb, taken, skipped, remark) {
  const left = skipped.length > 0 && [
    h("p", null, `${plural(skipped.length, "run")} cannot be ${verb.past}:`),
    listOf("Runs that are left out", skipped),
  ];
  if (!taken.length) {
    const body = left || h("p.muted", null, "None of them is in a state for that.");
    return dialog({ title: `No run can be ${verb.past}`, body });
  }
  const form = verb === CANCEL && reasonForm();
  const progress = h("p.muted", { role: "status" });
  const refusals = [];
  // After an outage the same button goes on from here.
  let handled = 0;

  async function submit() {
    const given = form ? form.read() : {};
    for (; handled < taken.length; handled++) {
      const [id] = taken[handled];
      fill(progress, `${handled} of ${taken.length} done`);
      await call(verb.method, { id, ...given }).catch((error) => {
        if (error.passing) throw error;
        refusals.push([id, error.message]);
      });
      await new Promise((resolve) => setTimeout(resolve, GAP_MS));
    }
  }

  const isDone = await dialog({
    title: `${verb.name} ${plural(taken.length, "run")}?`,
    body: [h("p.muted", null, verb.consequence, remark), listOf("Runs", taken), left, form?.node, progress],
    verb: `${verb.name} ${taken.length === 1 ? "the run" : "them"}`,
    submit,
  });
  if (refusals.length) {
    const title = `${plural(refusals.length, "run")} could not be ${verb.past}`;
    await dialog({ title, body: listOf("Runs that were refused", refusals) });
  } else if (isDone) {
    toast(`${plural(taken.length, "run")} ${verb === CANCEL ? "asked to stop" : verb.past}.`);
  }
  return isDone;
}

/** Applies the verb to these rows of the list. */
export async function applyToRuns(verb, runs) {
  const taken = [];
  const skipped = [];
  for (const { id, agent, preview } of runs) {
    const now = await call("runs.inspect", { id });
    if (verb === RESUME ? now.can_resume : now.can_cancel) taken.push([id, `${agent} · ${preview}`]);
    else skipped.push([id, (verb === RESUME && now.why_no_resume) || `It is ${now.status}.`]);
  }
  return apply(verb, taken, skipped);
}

/** Applies the verb to the runs that pass these filters now, on whichever page of the list they are. */
export async function applyToMatches(verb, filters) {
  const batch = await call(`${verb.method}_all`, { ...filters, dry_run: true, limit: MAX_RUNS });
  const remark = batch.next && ` More than ${plural(MAX_RUNS, "run")} match, and the newest are taken.`;
  return apply(verb, batch.done.map((id) => [id]), Object.entries(batch.skipped), remark);
}

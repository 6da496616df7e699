// Follows the run that holds a thread: its reply as it is written, and its tools' progress.
import { isProvisional, stream } from "../../lib/api.js";
import { fill, h } from "../../lib/dom.js";
import { growingMarkdown } from "../../lib/markdown.js";

/** `change` is given each function that alters the page. `moved` is called when the run's log has grown. */
export function liveReply(page, change, moved) {
  const written = h("div");
  const progress = h("p.muted.text");
  const node = h("div.live", null, written, progress);
  /** The run's id, what ends its stream, and the last step whose reply is among the messages. */
  let followed = null;
  let writing = null;

  function clear() {
    writing = null;
    fill(written);
  }

  function write({ step, text }) {
    if (step <= followed.shownStep) return;
    if (writing?.step !== step || writing.isCutOff) {
      writing = { step, ...growingMarkdown(page.signal, change) };
      fill(written, writing.node);
    }
    writing.add(text);
  }

  function take({ run_id: source, kind, data }) {
    const isOwn = source === followed.id;
    if (isOwn && kind === "text.delta") write(data);
    if (isOwn && kind === "text.reset") change(clear);
    if (isOwn && kind === "model.interrupted" && writing) writing.isCutOff = true;
    if (kind === "tool.progress") change(() => fill(progress, data.text));
    if (isProvisional(kind)) return;
    fill(progress);
    moved();
  }

  async function follow(run) {
    for await (const event of stream(run.id, AbortSignal.any([page.signal, run.over.signal]))) {
      if (run === followed) take(event);
    }
    // A run that is resumed needs a new stream.
    run.isOver = true;
    moved();
  }

  /** Live text goes in the same drawing in which its message comes, so that nothing flickers. */
  function show(current, messages) {
    if (followed && (followed.id !== current?.id || followed.isOver)) {
      followed.over.abort();
      followed = null;
      clear();
      fill(progress);
    }
    if (!current) return;
    if (!followed) {
      followed = { id: current.id, over: new AbortController() };
      follow(followed).catch(page.report);
    }
    const replies = messages.filter((message) => message.run_id === current.id && message.step !== null);
    followed.shownStep = replies.at(-1)?.step ?? -1;
    if (writing && (writing.step <= followed.shownStep || writing.isCutOff)) clear();
  }

  return { node, show };
}

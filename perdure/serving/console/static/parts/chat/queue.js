// The messages that wait for the thread's current run to end.
import { call } from "../../lib/api.js";
import { fill, h, keyed } from "../../lib/dom.js";
import { plural } from "../../lib/format.js";
import { action } from "../feedback.js";
import { badge } from "../widgets.js";
import { nameOf } from "./message.js";

/** `withdrawn` is awaited after a message has been withdrawn. */
export function queue(me, withdrawn) {
  const summary = h("summary.muted");
  const list = h("ul");
  const node = h("details.queue", { open: true, hidden: true }, summary, list);

  function entry({ run_id: id, text, writer, attachments }) {
    const words = [text, attachments.length && `(${plural(attachments.length, "attachment")})`];
    async function withdraw() {
      await call("runs.cancel", { id, reason: "The message was withdrawn." });
      await withdrawn();
    }
    return h("li", null,
      badge("queued"),
      h("b.clip", null, nameOf(writer, me)),
      h("span.clip", { dir: "auto", title: text }, words.filter(Boolean).join(" ")),
      action("Withdraw", withdraw, "quiet"));
  }

  function show(queued, more) {
    const count = plural(queued.length + more, "message");
    fill(summary, `${count} in the queue`, more > 0 && `, of which the first ${queued.length} are shown`);
    keyed(list, queued, (message) => message.run_id, entry);
    node.hidden = !queued.length;
  }

  return { node, show };
}

// One thread: its messages, the reply as it is written, its requests, its queue, and the box to type in.
import { call } from "../../lib/api.js";
import { focusOn, h } from "../../lib/dom.js";
import { batched, watch } from "../../lib/watch.js";
import { action } from "../feedback.js";
import { requestList } from "../requests.js";
import { empty } from "../widgets.js";
import { composer } from "./composer.js";
import { markUsed } from "./drafts.js";
import { liveReply } from "./live.js";
import { showCurrent, showMessages } from "./message.js";
import { queue } from "./queue.js";
import { transcript } from "./transcript.js";

/** A reader who is this near to the end is kept there. */
const NEAR_END_PX = 60;

/** Gives a function that makes a change, after which a reader who was at the end still is. */
function endKeeper(scroller) {
  const isAtEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PX;
  let wasAtEnd = true;
  function restore() {
    if (wasAtEnd) scroller.scrollTop = scroller.scrollHeight;
  }
  scroller.addEventListener("scroll", () => (wasAtEnd = isAtEnd()));
  // The room also changes when a phone is turned, or the box to type in grows.
  new ResizeObserver(restore).observe(scroller);
  return (change) => {
    wasAtEnd = isAtEnd();
    change();
    restore();
  };
}

/** `readOnly` says why nothing can be sent, if so. `changed` is called when a run begins, waits or ends. */
export function conversation(page, { agent, thread, readOnly, changed }) {
  const place = { agent, thread };
  const reader = transcript(agent, thread);
  const { known } = reader;
  const refreshSoon = batched(() => refresh(), 120);
  let current = null;
  let standing;

  const scroller = h("div.scroller.stack", { tabindex: 0, role: "region", "aria-label": "Conversation" });
  const stayingAtEnd = endKeeper(scroller);
  const earlier = action("Show earlier messages", showEarlier, "earlier");
  const welcome = empty("chat", `Talk to ${agent}`, "The thread is kept, so you can leave and come back.");
  const log = h("div.stack", { role: "log", "aria-label": "What was said" });
  const live = liveReply(page, stayingAtEnd, refreshSoon);
  const requests = requestList({ changed: () => refresh() });
  const status = h("div.run-line.row.muted");
  const queued = queue(page.me, () => refresh());
  const stop = action("Stop", stopCurrent, "danger");
  const foot = readOnly ? h("p.composer.muted", null, readOnly) : composer(place, stop, sent);
  const root = h("div.conversation", null, scroller, queued.node, foot);
  scroller.append(earlier, welcome, log, live.node, requests.node, status);
  for (const node of [earlier, welcome, status, stop]) node.hidden = true;

  function sent() {
    scroller.scrollTop = scroller.scrollHeight;
    refresh();
  }

  async function stopCurrent() {
    await call("runs.cancel", { id: current.id });
    focusOn(foot.querySelector("textarea"));
    await refresh();
  }

  /** The reader's place stays where it is, while messages are put above it. */
  async function showEarlier() {
    const first = log.children[0];
    const top = first.getBoundingClientRect().top;
    await reader.loadEarlier();
    await refresh();
    if (first.isConnected) scroller.scrollTop += first.getBoundingClientRect().top - top;
  }

  function draw({ state, page: newest, late }) {
    const focused = root.contains(document.activeElement) && document.activeElement;
    reader.merge(newest);
    current = state.current;
    const begun = new Set(known.messages.map((message) => message.run_id));
    showMessages(log, { known, late, current, place, me: page.me });
    live.show(current, known.messages);
    requests.show([...state.doubts, ...(current?.requests ?? [])]);
    showCurrent(status, current);
    queued.show(state.queued.filter((message) => !begun.has(message.run_id)), state.more_queued);
    earlier.hidden = !known.hasEarlier;
    welcome.hidden = begun.size > 0 || Boolean(readOnly);
    stop.hidden = !current;
    if (begun.size) markUsed(agent, thread);
    if (focused && document.activeElement.matches("body, [hidden], [hidden] *")) {
      focusOn((focused !== earlier && foot.querySelector("textarea")) || scroller);
    }
  }

  /** A card that somebody may be aiming at stays where it is, even if that leaves a new one out of view. */
  function holdingCards(change) {
    const mayAim = requests.node.matches(":hover") || matchMedia("(hover: none)").matches;
    const card = mayAim && requests.cards().find(({ isOpen }) => isOpen);
    const top = card && card.node.getBoundingClientRect().top;
    change();
    if (card && card.node.isConnected) scroller.scrollTop += card.node.getBoundingClientRect().top - top;
  }

  const refresh = watch(page, reader.load, (data) => {
    holdingCards(() => stayingAtEnd(() => draw(data)));
    const now = JSON.stringify([known.messages.at(-1)?.run_id, current?.status, data.state.doubts.length]);
    if (standing !== undefined && now !== standing) {
      changed();
      page.recount();
    }
    standing = now;
  });

  return root;
}

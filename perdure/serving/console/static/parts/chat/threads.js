// The list of an agent's threads, with its search box.
import { call } from "../../lib/api.js";
import { fill, h, keyed } from "../../lib/dom.js";
import { batched, watch } from "../../lib/watch.js";
import { ended } from "../../lib/words.js";
import { action } from "../feedback.js";
import { badge, link, when } from "../widgets.js";

const PAGE = 30;
/** Each title is read from a log, so the list is read less often than the conversation. */
const FRESH_FOR_MS = 20_000;

/** Choosing a thread draws the page anew, and must not lose the reader's place in the list. */
let place = {};

async function read({ agent, search, pages }) {
  const found = { threads: [], next: null, search };
  for (let page = 0; page < pages; page++) {
    const { items, next } = await call("threads.list", { agent, search, after: found.next, limit: PAGE });
    found.threads.push(...items);
    found.next = next;
    if (!next) break;
  }
  return found;
}

/** An owner sees a user's thread under its stored name, which begins with `@CALLER~`. */
function whose(thread) {
  const caller = thread.match(/^@([^~]+)~/)?.[1];
  return caller && h("span.clip", null, caller);
}

function describe({ title, thread, status, updated_at: updated }) {
  const standsOut = status === "failed" || !ended({ status });
  return [
    h("span.clip", { dir: "auto" }, title || thread),
    h("small.muted", null, when(updated), whose(thread), standsOut && badge(status)),
  ];
}

export function threadList(page, agent, current) {
  if (place.agent !== agent) place = { agent, search: "", pages: 1, scrolled: 0 };
  const box = h("input", { type: "search", placeholder: "Search threads", "aria-label": "Search threads" });
  const list = h("div.list");
  const nothing = h("p.muted", { role: "status" });
  const more = action("Older threads", () => {
    place.pages += 1;
    return refresh();
  }, "quiet");
  const scroller = h("div.found", null, list, nothing, more);
  let last = null;

  async function load() {
    // A search reads hundreds of titles, so it is not repeated by itself.
    if (last && (place.search || Date.now() - last.at < FRESH_FOR_MS)) return last.reading;
    const mine = { at: Date.now(), reading: read(place) };
    last = mine;
    mine.reading.catch(() => last === mine && (last = null));
    return mine.reading;
  }

  function entry(item) {
    const href = link("chat", { agent, thread: item.thread });
    return h("a", { href, title: item.title, "aria-current": item.thread === current && "true" },
      describe(item));
  }

  function show({ threads, next, search }) {
    const isFirst = !list.children.length;
    const keyOf = (item) => JSON.stringify(item);
    keyed(list, threads, keyOf, entry);
    const none = next ? "None among the newest threads" : "No thread has these words in its title";
    fill(nothing, !threads.length && (search ? none : "No threads yet"));
    fill(more, search ? "Search older threads" : "Older threads");
    if (!next && document.activeElement === more) (list.lastChild ?? box).focus();
    more.hidden = !next;
    if (isFirst) scroller.scrollTop = place.scrolled;
  }

  const update = watch(page, load, show);

  function refresh() {
    last = null;
    return update();
  }

  const searchSoon = batched(refresh, 300);
  box.value = place.search;
  box.maxLength = 200;
  box.addEventListener("input", () => {
    Object.assign(place, { search: box.value.trim(), pages: 1, scrolled: 0 });
    searchSoon();
  });
  scroller.addEventListener("scroll", () => (place.scrolled = scroller.scrollTop));
  more.hidden = true;
  const node = h("div.threads", { role: "navigation", "aria-label": "Threads" }, box, scroller);
  return { node, refresh: () => place.search || refresh() };
}

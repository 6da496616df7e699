import { items } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { watch } from "../lib/watch.js";
import { conversation, newId } from "../parts/conversation.js";
import { action } from "../parts/feedback.js";
import { empty, heading, link, select, when } from "../parts/widgets.js";

export async function chat(page) {
  const names = (await items("agents.list")).filter(({ kind }) => kind !== "workflow").map(({ name }) => name);
  const { agent = names[0], thread = `chat-${newId()}` } = page.query;
  if (!agent) return h("div.card", null, empty("agents", "No agents", "This gateway serves none that you may use."));
  // The address names a new thread at once, so that a reload comes back to it.
  if (!page.signal.aborted) history.replaceState(null, "", link("chat", { agent, thread }));
  const threads = h("div.threads", { role: "navigation", "aria-label": "Threads" });
  const entry = (item) =>
    h("a", { href: link("chat", { agent, thread: item.thread }), "aria-current": item.thread === thread && "true" },
      h("span.clip", null, item.thread), h("small.muted", null, when(item.updated_at)));
  const refresh = watch(page, () => items("threads.list", { agent }), (found) =>
    fill(threads, found.length ? found.map(entry) : h("p.muted", null, "No threads yet")), 15000);
  const top = heading("Chat", "Enter sends, and Shift+Enter starts a new line.",
    select("Agent", names.map((name) => [name, name]), agent, (name) => page.go({ agent: name, thread: "" })),
    action("New thread", () => page.go({ agent, thread: "" })));
  top.classList.add("chat-heading");
  return [top, h("div.card.chat", null, threads, conversation(page, agent, thread, refresh))];
}

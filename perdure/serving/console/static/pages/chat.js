// Chat: an agent's threads, and the conversation in one of them.
import { items } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { conversation } from "../parts/chat/conversation.js";
import { lastPlace, rememberPlace, unusedThread } from "../parts/chat/drafts.js";
import { threadList } from "../parts/chat/threads.js";
import { empty, link, select } from "../parts/widgets.js";

/** Why a thread takes no messages, if it does not. `served` is its agent, if the caller may start that. */
function whyReadOnly(agent, served, thread) {
  if (served?.kind === "workflow") {
    return `${agent} is a workflow, so it takes no messages. Its timeline is the place to send it a signal.`;
  }
  if (thread.includes(" > ")) return "This is the thread of a child run. Only its parent writes to it.";
  return served ? null : `You cannot start ${agent} here, so this thread is only for reading.`;
}

export async function chat(page) {
  const agents = await items("agents.list");
  const names = agents.filter(({ kind }) => kind !== "workflow").map(({ name }) => name);
  const place = page.query.agent ? page.query : { ...lastPlace(), ...page.query };
  const agent = place.agent ?? names[0];
  const title = h("h1", null, "Chat");
  if (!agent) {
    const hint = "This gateway serves none that you can talk to.";
    return [title, h("div.card", null, empty("agents", "No agents", hint))];
  }
  const thread = place.thread ?? unusedThread(agent);
  const readOnly = whyReadOnly(agent, agents.find(({ name }) => name === agent), thread);
  page.signal.throwIfAborted();
  // The address names a new thread at once, so that a reload comes back to it.
  history.replaceState(null, "", link("chat", { agent, thread }));
  if (!readOnly) rememberPlace({ agent, thread });

  const threads = threadList(page, agent, thread);
  const talk = conversation(page, { agent, thread, readOnly, changed: threads.refresh });
  const card = h("div.card.chat", null, threads.node, talk);

  // A narrow screen has room for the list or for the conversation.
  const toggle = h("button.show-threads", { type: "button", "aria-expanded": "false" }, "Threads");
  function showThreads(isShown) {
    card.classList.toggle("shows-threads", isShown);
    toggle.ariaExpanded = String(isShown);
  }
  toggle.addEventListener("click", () => showThreads(toggle.ariaExpanded === "false"));
  threads.node.addEventListener("click", ({ target }) => target.closest("a") && showThreads(false));

  const choices = [...new Set([...names, agent])].map((name) => [name, name]);
  const controls = h("div.row", null,
    select("Agent", choices, agent, (name) => (location.hash = link("chat", { agent: name }))),
    toggle,
    names.includes(agent) && h("a.button", { href: link("chat", { agent }) }, "New thread"));
  return h("div.chat-page", null, h("header", null, title, controls), card);
}

// Reads a thread: its state, its last messages, and the earlier ones that the reader has asked for.
import { call } from "../../lib/api.js";
import { parse } from "../../lib/markdown.js";
import { statesOfCalls } from "../../lib/steps.js";
import { stateOfFailure } from "../../lib/words.js";

const PAGE = 50;

async function eventsOf(id) {
  const events = [];
  for (let after = 0; after !== null; ) {
    const page = await call("runs.events", { id, after });
    events.push(...page.items);
    after = page.next;
  }
  return events;
}

/** What people found out about calls in doubt after their runs had ended, which no message tells. */
async function lateStates(messages) {
  const doubted = messages.filter(({ failure }) => failure && stateOfFailure(failure) === "unknown");
  const states = {};
  for (const id of new Set(doubted.map((message) => message.run_id))) {
    const { late_decisions: late } = await call("runs.inspect", { id });
    if (late.length) Object.assign(states, Object.fromEntries(statesOfCalls(await eventsOf(id), late)));
  }
  return states;
}

export function transcript(agent, thread) {
  const known = { messages: [], runs: new Map(), markdown: new Map(), hasEarlier: false };
  let last = null;

  async function readPage(before) {
    const page = await call("threads.transcript", { agent, thread, before, limit: PAGE });
    const replies = page.items.filter(({ role, text }) => role === "assistant" && text);
    const unseen = replies.map(({ text }) => text).filter((text) => !known.markdown.has(text));
    for (const [text, nodes] of await parse(unseen)) known.markdown.set(text, nodes);
    return page;
  }

  /** The state is read first, so the messages are never older than it. */
  async function load() {
    const state = await call("threads.get", { agent, thread });
    const version = JSON.stringify([state.version, state.doubts.map(({ id }) => id)]);
    let read = last;
    if (read?.version !== version) {
      const page = await readPage();
      read = { version, page, late: await lateStates([...known.messages, ...page.items]) };
      last = read;
    }
    // With the earliest id, the data differs once earlier messages have come, and so is drawn again.
    return { ...read, state, earliest: known.messages[0]?.id };
  }

  /** Puts the newest page in its place. If it joins nothing that is known, it is all that is known. */
  function merge({ items, runs, next }) {
    const kept = Math.max(known.messages.findIndex(({ id }) => id === items[0]?.id), 0);
    known.messages = [...known.messages.slice(0, kept), ...items];
    if (!kept) known.hasEarlier = next !== null;
    for (const run of runs) known.runs.set(run.id, run);
  }

  async function loadEarlier() {
    const before = known.messages[0].id;
    const { items, runs, next } = await readPage(before);
    if (known.messages[0]?.id !== before) return;
    known.messages.unshift(...items);
    known.hasEarlier = next !== null;
    for (const run of runs) known.runs.set(run.id, run);
    last = null;
  }

  return { known, load, merge, loadEarlier };
}

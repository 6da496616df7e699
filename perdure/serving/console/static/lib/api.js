// Calls the gateway's methods by name. Their verbs and paths come from its OpenAPI document.
import { pause } from "./watch.js";

const KEY = `perdure.token ${location.pathname}`;
const ENDINGS = ["run.completed", "run.failed", "run.cancelled"];

export const session = {
  token: () => sessionStorage.getItem(KEY),
  keep: (token) => sessionStorage.setItem(KEY, token),
  forget: () => sessionStorage.removeItem(KEY),
  onExpired() {},
};

async function send(path, options = {}) {
  const headers = { "content-type": "application/json" };
  if (session.token()) headers.authorization = `Bearer ${encodeURIComponent(session.token())}`;
  const response = await fetch(`.${path}`, { ...options, headers }).catch(() => {
    throw new Error("The gateway cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) session.onExpired();
  const { error } = await response.json().catch(() => ({}));
  const { status } = response;
  throw Object.assign(new Error(error?.message ?? `The gateway answered with status ${status}.`), { status });
}

let routes;

async function readRoutes() {
  const { paths } = await (await send("/openapi.json")).json();
  return new Map(Object.entries(paths).flatMap(([path, verbs]) =>
    Object.entries(verbs).map(([verb, { operationId }]) => [operationId, [verb.toUpperCase(), path]])));
}

async function request(name, parameters, signal) {
  const [method, template] = (routes ??= await readRoutes()).get(name);
  const rest = { ...parameters };
  const path = template.replace(/{(\w+)}/g, (_, key) => {
    delete rest[key];
    return encodeURIComponent(parameters[key]);
  });
  if (method === "POST" || method === "PUT") return send(path, { method, signal, body: JSON.stringify(rest) });
  const query = new URLSearchParams(Object.entries(rest).filter(([, value]) => value != null && value !== ""));
  return send(`${path}?${query}`, { method, signal });
}

// An integer beyond 2**53 keeps its digits, so that a person approves the number that the tool gets.
const exact = (_, value, context) =>
  typeof value === "number" && !Number.isSafeInteger(value) && /^-?\d+$/.test(context?.source)
    ? JSON.rawJSON(context.source)
    : value;

export const parseJson = (source) => JSON.parse(source, exact);
export const call = async (name, parameters) => parseJson(await (await request(name, parameters)).text());
export const items = async (name, parameters) => (await call(name, parameters)).items;

async function* frames(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = (pending + chunk.value).split("\n");
    pending = lines.pop();
    for (const line of lines) if (line.startsWith("data: ")) yield JSON.parse(line.slice(6));
  }
}

/** A browser has six connections to a host for all its tabs, so a hidden tab gives its stream up. */
function whileVisible(signal) {
  const hidden = new AbortController();
  const either = AbortSignal.any([signal, hidden.signal]);
  document.addEventListener("visibilitychange", () => hidden.abort(), { signal: either });
  return [either, () => hidden.abort()];
}

/** The events of a run's tree until it ends. After a lost connection it goes on from its cursor. */
export async function* stream(id, signal) {
  let after;
  let ended = false;
  for (; !signal.aborted; await pause(1000, signal)) {
    if (document.hidden) continue;
    const [visible, release] = whileVisible(signal);
    try {
      for await (const event of frames(await request("runs.subscribe", { id, after }, visible))) {
        if (event.error) throw new Error(event.error.message);
        after = event.cursor;
        if (event.run_id === id) ended = ENDINGS.includes(event.kind);
        yield event;
      }
      if (ended) return;
    } catch (error) {
      if (error.status < 500 && error.status !== 429) throw error;
    } finally {
      release();
    }
  }
}

/** Whether a stream's events of this kind are provisional, and so never in a run's log. */
export const isProvisional = (kind) => kind.startsWith("text.") || kind === "tool.progress" || kind === "output.partial";

// Calls the gateway's methods by name. Their verbs and paths come from its OpenAPI document.
import { session } from "./session.js";
import { pause } from "./watch.js";

const ENDINGS = ["run.completed", "run.failed", "run.cancelled"];
/** A connection that died without a word would otherwise hold up a view for ever. */
const READ_WITHIN_MS = 30_000;

/** `passing` marks an error that may go away by itself, so that the call is worth making again. */
function unreachable() {
  const error = new Error("The gateway cannot be reached.");
  throw Object.assign(error, { passing: true });
}

async function refusal(response) {
  const { status } = response;
  const { error } = await response.json().catch(() => ({}));
  const message = error?.message ?? `The gateway answered with status ${status}.`;
  const passing = status >= 500 || status === 408 || status === 429;
  return Object.assign(new Error(message), { status, code: error?.code, passing });
}

async function send(path, { tenant, ...options }) {
  const headers = { "content-type": "application/json" };
  if (session.token()) headers.authorization = `Bearer ${encodeURIComponent(session.token())}`;
  if (tenant) headers["perdure-tenant"] = encodeURIComponent(tenant);
  const response = await fetch(`.${path}`, { ...options, headers }).catch(unreachable);
  if (response.ok) return response;
  if (response.status === 401) session.onExpired();
  throw await refusal(response);
}

let routes;

async function readRoutes() {
  const response = await send("/openapi.json", { signal: AbortSignal.timeout(READ_WITHIN_MS) });
  const { paths } = await response.json().catch(unreachable);
  const found = new Map();
  for (const [path, verbs] of Object.entries(paths)) {
    for (const [verb, { operationId }] of Object.entries(verbs)) {
      found.set(operationId, [verb.toUpperCase(), path]);
    }
  }
  return found;
}

async function request(name, parameters, { signal, tenant = session.tenant() } = {}) {
  routes ??= await readRoutes();
  const [method, template] = routes.get(name);
  const rest = { ...parameters };
  const path = template.replace(/{(\w+)}/g, (_, key) => {
    delete rest[key];
    return encodeURIComponent(parameters[key]);
  });
  if (method === "POST" || method === "PUT") {
    return send(path, { method, signal, tenant, body: JSON.stringify(rest) });
  }
  const given = Object.entries(rest).filter(([, value]) => value != null && value !== "");
  signal ??= AbortSignal.timeout(READ_WITHIN_MS);
  return send(`${path}?${new URLSearchParams(given)}`, { method, signal, tenant });
}

export const significantDigits = (number) => number.replace(/e.*|\D/gi, "").replace(/^0+|0+$/g, "");

/** A number that a float would round keeps its digits, so that the tool gets what a person sees or types. */
function exact(_, value, context) {
  if (typeof value !== "number" || !context) return value;
  const isRounded = /^-?\d+$/.test(context.source)
    ? !Number.isSafeInteger(value)
    : significantDigits(context.source) !== significantDigits(String(value));
  return isRounded ? JSON.rawJSON(context.source) : value;
}

export const parseJson = (source) => JSON.parse(source, exact);

/** As `call`, but gives the JSON as it was sent, in which 1.0 is still not 1. */
export async function callForText(name, parameters, options) {
  const response = await request(name, parameters, options);
  return response.text().catch(unreachable);
}

/** Calls a method in the chosen tenant. With the option `tenant: null`, it is the token's own. */
export const call = async (...given) => parseJson(await callForText(...given));

export const items = async (name, parameters, options) => (await call(name, parameters, options)).items;

async function* frames(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = (pending + chunk.value).split("\n");
    pending = lines.pop();
    for (const line of lines) if (line.startsWith("data: ")) yield parseJson(line.slice(6));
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
export async function* stream(id, signal, after) {
  let ended = false;
  for (; !signal.aborted; await pause(1000, signal)) {
    if (document.hidden) continue;
    const [visible, release] = whileVisible(signal);
    try {
      const response = await request("runs.subscribe", { id, after }, { signal: visible });
      for await (const event of frames(response)) {
        if (event.error) throw new Error(event.error.message);
        after = event.cursor;
        if (event.run_id === id) ended = ENDINGS.includes(event.kind);
        yield event;
      }
      if (ended) return;
    } catch (error) {
      if (error.status && !error.passing) throw error;
    } finally {
      release();
    }
  }
}

/** Whether a stream's events of this kind are provisional, and so never in a run's log. */
export const isProvisional = (kind) =>
  kind.startsWith("text.") || kind === "tool.progress" || kind === "output.partial";

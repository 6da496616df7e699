// Signs the tab in, and shows the page that the address names.
import { call, items } from "./lib/api.js";
import { fill } from "./lib/dom.js";
import { session } from "./lib/session.js";
import { persist } from "./lib/watch.js";
import { agents } from "./pages/agents.js";
import { chat } from "./pages/chat.js";
import { inbox } from "./pages/inbox.js";
import { overview } from "./pages/overview.js";
import { run } from "./pages/run.js";
import { runs } from "./pages/runs.js";
import { schedules } from "./pages/schedules.js";
import { signIn } from "./pages/sign-in.js";
import { workers } from "./pages/workers.js";
import { reporter } from "./parts/problem.js";
import { shell } from "./parts/shell.js";
import { empty, link } from "./parts/widgets.js";

const owns = (me) => me.trust === "owner";
const operates = (me) => owns(me) && me.tenant === "default";

const PAGES = {
  overview: { title: "Overview", view: overview, for: owns },
  runs: { title: "Runs", view: runs },
  run: { title: "Run", view: run, under: "runs" },
  inbox: { title: "Inbox", view: inbox },
  chat: { title: "Chat", view: chat },
  agents: { title: "Agents", view: agents },
  schedules: { title: "Schedules", view: schedules, for: owns },
  workers: { title: "Workers", view: workers, for: operates },
};

const app = document.getElementById("app");
let frame = null;
let visit = new AbortController();

/** Who is signed in, as they are in the chosen tenant, and the tenants that they may choose from. */
async function identify() {
  const own = await call("me.get", {}, { tenant: null });
  if (!own.all_tenants) {
    session.choose(null);
    return { me: own, tenants: [] };
  }
  const me = session.tenant() ? await call("me.get") : own;
  const found = await items("tenants.list", {}, { tenant: null });
  return { me, tenants: [...new Set([own.tenant, ...found, me.tenant])] };
}

async function enter(loading) {
  const { me, tenants } = await persist(loading, identify);
  const pages = new Map(Object.entries(PAGES).filter(([, page]) => page.for?.(me) ?? true));
  frame = { ...shell(me, tenants, pages), me, pages };
  fill(app, frame.root);
}

/** Makes a page's content. An attempt that fails is ended, with all that it had started to load. */
async function attempt(view, page) {
  const failed = new AbortController();
  const signal = AbortSignal.any([page.signal, failed.signal]);
  try {
    return await view({ ...page, signal, report: reporter(signal) });
  } catch (error) {
    failed.abort();
    throw error;
  }
}

async function show(loading) {
  const { signal } = loading;
  const [, wanted, search] = location.hash.match(/^#\/(\w+)\??(.*)/) ?? [];
  const name = frame.pages.has(wanted) ? wanted : frame.pages.keys().next().value;
  const { title, view, under } = frame.pages.get(name);
  const query = Object.fromEntries(new URLSearchParams(search));
  function go(changes) {
    location.hash = link(name, { ...query, ...changes });
  }
  function draw(content) {
    if (!signal.aborted) frame.show(under ?? name, content);
  }
  function drawFailure(error) {
    const advice = error.passing ? "It appears as soon as the gateway answers." : error.message;
    draw(empty(under ?? name, `${title} cannot be shown`, advice));
    throw error;
  }
  document.title = `${title} · Perdure`;
  const page = { query, signal, go, me: frame.me, recount: frame.recount };
  await persist(loading, () => attempt(view, page).then(draw, drawFailure));
}

async function route() {
  visit.abort();
  visit = new AbortController();
  const loading = { signal: visit.signal, report: reporter(visit.signal) };
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) {
    session.keep(token);
    history.replaceState(null, "", "#/");
    if (frame) return location.reload();
  }
  try {
    if (!frame) await enter(loading);
    await show(loading);
  } catch (error) {
    // Once there is a frame, the error is on the screen already.
    if (frame || loading.signal.aborted) return;
    visit.abort();
    signIn(app, error, route);
  }
}

session.onExpired = () => frame && location.reload();
addEventListener("hashchange", route);
route();

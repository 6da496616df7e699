import { call, session } from "./lib/api.js";
import { fill, h } from "./lib/dom.js";
import { agents } from "./pages/agents.js";
import { chat } from "./pages/chat.js";
import { inbox } from "./pages/inbox.js";
import { overview } from "./pages/overview.js";
import { run } from "./pages/run.js";
import { runs } from "./pages/runs.js";
import { schedules } from "./pages/schedules.js";
import { signIn } from "./pages/sign-in.js";
import { workers } from "./pages/workers.js";
import { shell } from "./parts/shell.js";
import { link } from "./parts/widgets.js";

const owns = (me) => me.trust === "owner";
const PAGES = {
  overview: { title: "Overview", view: overview, for: owns },
  runs: { title: "Runs", view: runs },
  run: { title: "Run", view: run, under: "runs" },
  inbox: { title: "Inbox", view: inbox },
  chat: { title: "Chat", view: chat },
  agents: { title: "Agents", view: agents },
  schedules: { title: "Schedules", view: schedules, for: owns },
  workers: { title: "Workers", view: workers, for: (me) => owns(me) && me.tenant === "default" },
};

const app = document.getElementById("app");
let frame = null;
let visit = new AbortController();

async function enter(signal) {
  const me = await call("me.get");
  const pages = new Map(Object.entries(PAGES).filter(([, page]) => page.for?.(me) ?? true));
  if (signal.aborted) return;
  frame = { ...shell(me, pages), pages };
  fill(app, frame.root);
}

async function show(signal) {
  const [, wanted, search] = location.hash.match(/^#\/(\w+)\??(.*)/) ?? [];
  const name = frame.pages.has(wanted) ? wanted : frame.pages.keys().next().value;
  const { title, view, under } = frame.pages.get(name);
  const query = Object.fromEntries(new URLSearchParams(search));
  const problem = h("p.notice.bad", { role: "alert", hidden: true });
  const report = (error) => Object.assign(problem, { hidden: !error, textContent: error?.message ?? "" });
  const go = (changes) => {
    location.hash = link(name, Object.entries({ ...query, ...changes }).filter(([, value]) => value));
  };
  document.title = `${title} · Perdure`;
  let content;
  try {
    content = await view({ query, signal, go, report, recount: frame.recount });
  } catch (error) {
    report(error);
  }
  if (!signal.aborted) frame.show(under ?? name, [problem, content]);
}

async function route() {
  visit.abort();
  const { signal } = (visit = new AbortController());
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) {
    session.keep(token);
    history.replaceState(null, "", "#/");
    if (frame) return location.reload();
  }
  try {
    if (!frame) await enter(signal);
  } catch (error) {
    return fill(app, signIn(error, route));
  }
  if (!signal.aborted) await show(signal);
}

session.onExpired = () => frame && location.reload();
addEventListener("hashchange", route);
route();

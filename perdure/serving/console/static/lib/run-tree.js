// Reads a run with the logs of its children, each time only what is new.
import { call } from "./api.js";
import { stepsOf } from "./steps.js";
import { ended } from "./words.js";

/** The most logs that one page reads. A run with more children links to their own pages. */
const MAX_LOGS = 20;

const isAttached = ({ kind, data }) => kind === "child.started" && !data.detached;
const hasDoubt = (log) => log.steps.some((step) => step.data.kind === "doubt" && !step.decision);

export class RunTree {
  /** By the id of each run that is shown: its `events`, its `steps`, and whether it `isOver`. */
  #logs = new Map();
  #reading = Promise.resolve();
  /** Whether there are children whose logs are not read. */
  isLarge = false;

  constructor(id) {
    this.id = id;
  }

  /** Gives the run's state and its tree's `version`. Reads take turns, as each goes on from the last. */
  read() {
    const next = () => this.#read();
    this.#reading = this.#reading.then(next, next);
    return this.#reading;
  }

  /** The root's events, read anew. */
  async events() {
    await this.read();
    return this.#logs.get(this.id).events;
  }

  async #read() {
    const run = await call("runs.inspect", { id: this.id });
    // The root is always read, as a run that has failed can be resumed.
    const hasMoved = await this.#readLog(this.id, run.late_decisions);
    const ids = [this.id];
    this.isLarge = false;
    for (const id of ids) {
      if (id !== this.id) await this.#readChild(id, run, hasMoved);
      const children = new Set(this.#logs.get(id).steps.filter(isAttached).map((step) => step.data.child));
      if (ids.length + children.size > MAX_LOGS) this.isLarge = true;
      else ids.push(...children);
    }
    for (const id of this.#logs.keys()) {
      if (!ids.includes(id)) this.#logs.delete(id);
    }
    const version = [...this.#logs.values()].map((log) => [log.events.length, log.late.length]);
    return { run, version };
  }

  async #readChild(id, root, hasRootMoved) {
    const log = this.#logs.get(id);
    const isAtRest = log?.isOver && (log.status === "completed" || (ended(root) && !hasRootMoved));
    if (isAtRest && !hasDoubt(log)) return;
    try {
      const child = log?.isOver && hasDoubt(log) && (await call("runs.inspect", { id }));
      await this.#readLog(id, child ? child.late_decisions : log?.late ?? []);
    } catch (error) {
      // A child that was copied into a rewind may have been erased since.
      if (error.status !== 404) throw error;
      this.#logs.set(id, { events: [], steps: [], late: [], isOver: true, status: "completed" });
    }
  }

  /** Gives whether the log has grown. */
  async #readLog(id, late) {
    const old = this.#logs.get(id) ?? { events: [], late: [] };
    let { events } = old;
    for (let hasMore = true; hasMore; ) {
      const page = await call("runs.events", { id, after: events.at(-1)?.seq });
      events = events.concat(page.items);
      hasMore = page.next !== null;
    }
    const hasGrown = events.length > old.events.length;
    if (hasGrown || late.length !== old.late.length) {
      const status = events.at(-1).kind.replace(/^run\./, "");
      this.#logs.set(id, { events, late, status, steps: stepsOf(events, late), isOver: ended({ status }) });
    }
    return hasGrown;
  }

  /** The steps, each child's beneath the step that started it. They also have `run` and `depth`. */
  steps(id = this.id, depth = 0, seen = new Set()) {
    if (seen.has(id)) return []; // a child that was resumed has a second step
    seen.add(id);
    return (this.#logs.get(id)?.steps ?? []).flatMap((step) => [
      { ...step, id: `${id} ${step.id}`, run: id, depth },
      ...(isAttached(step) ? this.steps(step.data.child, depth + 1, seen) : []),
    ]);
  }
}

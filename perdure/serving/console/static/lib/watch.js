// The one way of loading. An error is shown for as long as it lasts, and an outage is waited out.

const RETRY_MS = 1500;

/** Waits for `ms`, or until the signal aborts. */
export function pause(ms, signal) {
  return new Promise((resolve) => {
    if (signal.aborted) return resolve();
    const timer = setTimeout(wake, ms);
    signal.addEventListener("abort", wake);
    function wake() {
      clearTimeout(timer);
      signal.removeEventListener("abort", wake);
      resolve();
    }
  });
}

/** Reads something once, however long an outage lasts. Rejects on a refusal, or when the page is left. */
export async function persist({ signal, report }, load) {
  const source = Symbol();
  while (true) {
    signal.throwIfAborted();
    try {
      const data = await load();
      signal.throwIfAborted();
      report(null, source);
      return data;
    } catch (error) {
      report(error, source);
      if (!error.passing) throw error;
    }
    await pause(RETRY_MS, signal);
  }
}

/**
 * Keeps a view up to date until the page is left, and gives a function that refreshes it now.
 * `show` is called only when the data has changed, so that a selection of text survives.
 */
export function watch({ signal, report }, load, show, every = 3000) {
  const source = Symbol();
  let shown;
  let asked = 0;
  let answered = 0;
  let isOutage = false;

  async function refresh() {
    const turn = ++asked;
    try {
      const data = await load();
      if (signal.aborted || turn < answered) return;
      answered = turn;
      isOutage = false;
      report(null, source);
      // The minute is included because a view may show how long something has taken so far.
      const latest = JSON.stringify([data, new Date().getMinutes()]);
      if (latest !== shown) show(data);
      shown = latest;
    } catch (error) {
      if (signal.aborted || turn < answered) return;
      isOutage = Boolean(error.passing);
      report(error, source);
    }
  }

  async function repeat() {
    while (!signal.aborted) {
      if (!document.hidden || !answered) await refresh();
      await pause(isOutage ? Math.min(every, RETRY_MS) : every, signal);
    }
  }

  document.addEventListener("visibilitychange", () => document.hidden || refresh(), { signal });
  repeat();
  return refresh;
}

/** Makes a burst of calls into one, shortly after the first. */
export function batched(work, ms = 60) {
  let timer = null;
  return () => {
    timer ??= setTimeout(() => {
      timer = null;
      work();
    }, ms);
  };
}

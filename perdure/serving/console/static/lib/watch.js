export function pause(ms, signal) {
  return new Promise((resolve) => {
    const timer = setTimeout(wake, ms);
    signal.addEventListener("abort", wake);
    function wake() {
      clearTimeout(timer);
      signal.removeEventListener("abort", wake);
      resolve();
    }
  });
}

/**
 * Keeps a view up to date until the page is left, and gives a function that refreshes it now.
 * `show` is called only when the data has changed, so that focus and selection survive.
 */
export function watch({ signal, report }, load, show, every = 3000) {
  let shown;
  let asked = 0;
  let answered = 0;
  async function refresh() {
    const turn = ++asked;
    try {
      const data = await load();
      if (signal.aborted || turn < answered) return;
      answered = turn;
      report(null);
      // The minute is included because times are shown as "3m ago".
      const latest = JSON.stringify([data, new Date().getMinutes()]);
      if (latest !== shown) show(data);
      shown = latest;
    } catch (error) {
      if (!signal.aborted) report(error);
    }
  }
  (async () => {
    while (!signal.aborted) {
      if (!document.hidden || !asked) await refresh();
      await pause(every, signal);
    }
  })();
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

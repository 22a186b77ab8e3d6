// Talking to the service. The token leaves the page only as a bearer header.
import { h } from "./dom.js";
import { t } from "./words.js";

export const token = {
  get: () => localStorage.getItem("tightrein.token"),
  set: (secret) => localStorage.setItem("tightrein.token", secret),
  forget: () => localStorage.removeItem("tightrein.token"),
};
/** Says "offline", "online" and "refused". */
export const connection = new EventTarget();

/** Names a run in the query, since a browser would rewrite a path that holds an id such as "..". */
export const about = ({ id, scope }) => ({ id, scope });

/** Keeps a long whole number as its digits. As a float, an account number would be shown wrong. */
export const parse = (json) =>
  JSON.parse(json.replace(/"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.eE+-]*/g, (x) => (/^-?\d{16,}$/.test(x) ? `"${x}"` : x)));

async function send(path, query, options) {
  const given = Object.entries(query ?? {}).filter(([, value]) => value);
  const headers = { Authorization: `Bearer ${token.get()}` };
  const reply = await fetch(`${path}?${new URLSearchParams(given)}`, { ...options, headers }).catch(() => null);
  options.signal?.throwIfAborted();
  const status = !reply || reply.status > 500 ? 0 : reply.status;
  connection.dispatchEvent(new Event(status === 401 ? "refused" : status ? "online" : "offline"));
  if (reply?.ok) return reply;
  const { detail } = (await reply?.json().catch(() => null)) ?? {};
  const why = status ? (detail ?? `HTTP ${status}`) : t("The service cannot be reached.");
  throw Object.assign(new Error(why), { status });
}

async function read(reply, signal) {
  const text = await (await reply).text();
  signal?.throwIfAborted();
  return parse(text);
}

export const get = (path, query, signal) => read(send(path, query, { signal }), signal);
export const post = (path, query, body = {}) =>
  read(send(path, query, { method: "POST", body: JSON.stringify(body) }));

/** Calls `onNews` whenever the run's server-sent events bring any. EventSource cannot send a header. */
export async function listen(run, signal, onNews) {
  const reader = (await send("runs/_/events", about(run), { signal })).body.getReader();
  while (!(await reader.read()).done) onNews();
}

/** Calls `work` now and then every few seconds, and says in `place` why it failed. Returns a way to call it sooner. */
export function watch(signal, seconds, place, work, { unseen = false } = {}) {
  let [wake, again, trouble] = [() => {}, false, null];
  const sooner = () => wake((again = true));
  document.addEventListener("visibilitychange", sooner, { signal });
  (async () => {
    while (!signal.aborted) {
      const began = performance.now();
      again = false;
      try {
        if (unseen || !document.hidden) await work();
        trouble?.remove();
      } catch (error) {
        if (error.status === undefined && !signal.aborted) reportError(error);
        const waiting = place?.querySelector(":scope > .loading, :scope > .problem");
        const why = error.status === 404 ? t("There is no such run, or this token cannot see it.") : error.message;
        if (waiting?.textContent !== why) waiting?.replaceWith((trouble = h("p.problem", { role: "alert" }, why)));
      }
      const rest = Math.max(seconds * 1000, Math.min(4 * (performance.now() - began), 30_000)); // spares a busy service
      if (!again) await new Promise((resolve) => setTimeout((wake = resolve), rest));
    }
  })();
  return sooner;
}

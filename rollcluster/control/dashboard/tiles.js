// The row of figures that says what is happening now.

import {html} from "./dom.js";
import {clock, count, counted, duration, figure, megabytes, percent, sum} from "./format.js";

const RECENT_SECONDS = 10;  // as for the status's percentiles

export function tiles(status, traffic) {
  const recent = recentTraffic(traffic);
  return html("div", {id: "tiles"},
    strength(status),
    tile("rate", "Requests per second", figure(recent.rate), `${count(status.totals.requests)} in all`),
    failures(status, recent),
    latency(status),
    load(status),
    tile("cache", "Cache", megabytes(status.cache.size), counted(status.cache.entries, "entry", "entries")));
}

function tile(id, label, value, detail, tone = "") {
  return html("div", {id, class: `tile ${tone}`},
    html("small", {}, label), html("b", {}, value), html("small", {}, detail));
}

function recentTraffic(traffic) {
  const samples = traffic.slice(-RECENT_SECONDS - 1);
  if (samples.length < 2) return {rate: 0, requests: 0, errors: 0};
  const [seconds, requests, errors] = samples.at(-1).map((value, column) => value - samples[0][column]);
  return {rate: requests / seconds, requests, errors};
}

function strength({strength, at_strength, totals}) {
  const pools = Object.values(strength);
  const value = `${sum(pools, "serving")} of ${sum(pools, "wanted")}`;
  const crashes = `${counted(totals.crashes, "crash", "crashes")} in all`;
  return tile("strength", "Workers serving", value, crashes, at_strength ? "" : "bad");
}

function failures({incidents, totals}, {requests, errors}) {
  const label = "Answers with 5xx";
  const share = requests > 0 ? percent(errors / requests) : "-";
  const failing = incidents.find(({kind, end}) => kind === "errors" && end === null);
  if (failing) return tile("failures", label, share, `since ${clock(failing.start)}`, "bad");
  return tile("failures", label, share, `${count(totals.errors)} in all`, errors > 0 ? "warn" : "");
}

function latency({latency: {p50, p99}}) {
  const label = "Median latency";
  if (p50 === null) return tile("latency", label, "-", "no recent answer");
  return tile("latency", label, duration(p50), `p99 ${duration(p99)}`);
}

function load({workers, backlog, queue_wait}) {
  const web = workers.filter(worker => worker.pool === "web");
  const serving = web.filter(worker => worker.state === "serving");
  const threads = sum(serving, "threads"), waiting = sum(web, "queued") + backlog;
  const wait = queue_wait.p99 === null ? "" : `, p99 ${duration(queue_wait.p99)}`;
  const detail = `${count(waiting)} waiting${wait}`;
  if (threads === 0) return tile("load", "Requests in flight", count(sum(web, "in_flight")), detail);
  const busy = sum(serving, "busy_threads");
  return tile("load", "Threads busy", `${busy} of ${threads}`, detail, busy === threads && waiting > 0 ? "warn" : "");
}

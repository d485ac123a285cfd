// Says whether the site is well: in the banner, and in the tab's title and icon.

import {LoggedOut} from "./api.js";
import {byId, html, show} from "./dom.js";
import {clock, counted, toneOf} from "./format.js";
import {allIncidents} from "./incidents.js";

const HEADLINES = {
  starting: "Starting: nothing serves yet",
  serving: "Serving",
  reloading: "Serving, with a rollout under way",
  restarting: "Serving, while the master restarts",
  degraded: "Degraded",
  down: "Down: no request is being answered",
  stopping: "Stopping",
};
const ICON_COLOURS = {good: "#1a9c4b", busy: "#2563eb", warn: "#e08a00", bad: "#d62c2c"};

export function drawVerdict(status) {
  const elsewhere = (status.fleet?.hosts ?? []).map(troubleOf).filter(Boolean);
  const isFailing = status.incidents.some(({kind, end}) => kind === "errors" && end === null);
  let tone = isFailing ? "bad" : toneOf(status.state);
  let headline = HEADLINES[status.state], title = status.state;
  if (elsewhere.length && ["good", "busy"].includes(tone)) {
    const hosts = counted(elsewhere.length, "other host is", "other hosts are");
    [tone, headline, title] = ["warn", `This host serves, but ${hosts} not well`, `${hosts} not well`];
  }
  const incidents = allIncidents(status).length;
  if (incidents && tone === "good") headline = `Serving now, after ${counted(incidents, "incident")} in the last hour`;
  draw({
    tone, headline,
    title: `${status.name}: ${title}`,
    problems: [...status.problems, ...elsewhere],
    notes: status.notices.map(notice => `Note: ${notice}`),
  });
}

// `status` is the last one that came, if any did.
export function drawSilence(status, error) {
  const isLoggedOut = error instanceof LoggedOut;
  const since = status ? ` since ${clock(status.time)}` : "";
  draw({
    tone: "bad",
    headline: isLoggedOut ? "Logged out" : `No answer${since}`,
    title: `${status?.name ?? "rollcluster"}: ${isLoggedOut ? "logged out" : "no answer"}`,
    problems: [error.message],
    notes: status ? [`The figures below are old. They are from ${clock(status.time)}.`] : [],
  });
}

function troubleOf({name, app, state, health, lost_at}) {
  if (lost_at) return `${name} (${app}) has been silent since ${clock(lost_at)}`;
  if (!["degraded", "down"].includes(state)) return null;
  return `${name} (${app}) is ${state}: ${health.problems.join("; ")}`;
}

function draw({tone, headline, title, problems, notes}) {
  byId("verdict").className = tone;
  show(byId("verdict"),
    html("h2", {}, headline),
    problems.length > 0 && html("ul", {}, problems.map(problem => html("li", {}, problem))),
    notes.map(note => html("p", {}, note)));
  document.title = title;
  const dot = `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 2 2">` +
    `<circle cx="1" cy="1" r="1" fill="${ICON_COLOURS[tone]}"/></svg>`;
  const icon = `data:image/svg+xml,${encodeURIComponent(dot)}`;
  if (byId("icon").href !== icon) byId("icon").href = icon;
}

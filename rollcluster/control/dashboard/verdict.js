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

export function drawVerdict(snapshot) {
  const elsewhere = (snapshot.fleet?.hosts ?? []).map(troubleOf).filter(Boolean);
  const isFailing = snapshot.incidents.some(({kind, end}) => kind === "errors" && end === null);
  let tone = isFailing ? "bad" : toneOf(snapshot.state);
  let headline = HEADLINES[snapshot.state], title = snapshot.state;
  if (elsewhere.length && ["good", "busy"].includes(tone)) {
    const hosts = counted(elsewhere.length, "other host is", "other hosts are");
    [tone, headline, title] = ["warn", `This host serves, but ${hosts} not well`, `${hosts} not well`];
  }
  const incidents = allIncidents(snapshot).length;
  if (incidents && tone === "good") headline = `Serving now, after ${counted(incidents, "incident")} in the last hour`;
  draw({
    tone, headline,
    title: `${snapshot.name}: ${title}`,
    problems: [...snapshot.problems, ...elsewhere],
    notes: snapshot.notices.map(notice => `Note: ${notice}`),
  });
}

// `snapshot` is the last one that came, if any did.
export function drawSilence(snapshot, error) {
  const isLoggedOut = error instanceof LoggedOut;
  const since = snapshot ? ` since ${clock(snapshot.time)}` : "";
  draw({
    tone: "bad",
    headline: isLoggedOut ? "Logged out" : `No answer${since}`,
    title: `${snapshot?.name ?? "rollcluster"}: ${isLoggedOut ? "logged out" : "no answer"}`,
    problems: [error.message],
    notes: snapshot ? [`The figures below are old. They are from ${clock(snapshot.time)}.`] : [],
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

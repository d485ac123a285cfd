// One rollout, as the history and the line under the buttons both show it.

import {html} from "./dom.js";
import {badge, clock, duration, releaseName} from "./format.js";

const KINDS = {start: "Start", reload: "Reload", rollback: "Rollback", restart: "Restart"};

export const isOver = rollout => ["complete", "failed"].includes(rollout.state);
// It is complete only if it has reached every host.
export const stateOf = ({state, skipped}) => state === "complete" && skipped.length > 0 ? "partial" : state;
export const keyOf = rollout => `${rollout.isFleetWide} ${rollout.generation} ${rollout.requested}`;

// This host's, and those of all hosts. Oldest first.
export function allRollouts({rollouts, fleet}) {
  return [
    ...(fleet?.rollouts ?? []).map(rollout => ({...rollout, isFleetWide: true})),
    ...rollouts.map(rollout => ({...rollout, isFleetWide: false})),
  ].sort((a, b) => a.requested - b.requested);
}

export function rolloutEntry(rollout, tone = "") {
  const {kind, generation, state, release, seconds, hosts, isFleetWide} = rollout;
  const isRunning = state === "running";
  const outcomes = Object.entries(hosts ?? {}).map(([host, outcome]) => `${host}: ${outcome}`);
  return html("article", {"data-key": keyOf(rollout), class: tone},
    html("div", {class: "facts"},
      html("b", {}, KINDS[kind], isFleetWide ? " of all hosts" : `, generation ${generation}`),
      badge(stateOf(rollout)),
      release && html("code", {title: release.directory}, releaseName(release)),
      html("small", {}, clock(rollout.requested), seconds !== null && `, took ${duration(seconds)}`),
      isRunning && html("progress", rollout.total ? {value: rollout.done, max: rollout.total} : {}),
      html("span", {}, isRunning ? rollout.steps.at(-1) : rollout.reason)),
    outcomes.length > 0 && html("p", {}, outcomes.join(" · ")),
    traceback(rollout.traceback));
}

export function traceback(text) {
  if (!text) return null;
  return html("details", {}, html("summary", {}, "Traceback"), html("pre", {}, text));
}

// What has gone wrong in the last hour, on this host and on the others.

import {html} from "./dom.js";
import {age, badge, clock, count, releaseName} from "./format.js";
import {traceback} from "./rollouts.js";

const KINDS = {errors: "Errors", timeouts: "Timeouts", crashes: "Crashes", overload: "Overload"};
const CAUSES_LISTED = 5;
const SUSPECT_SECONDS = 900;

// Those that go on come first, in the order in which they began, and then the newest.
export function allIncidents({incidents, fleet}) {
  const elsewhere = (fleet?.hosts ?? []).flatMap(({name, state, health}) => health.incidents.map(incident =>
    ({...incident, host: name, isStale: ["lost", "unknown"].includes(state)})));
  const all = [...incidents, ...elsewhere].sort((a, b) => a.start - b.start);
  return [...all.filter(({end}) => end === null), ...all.filter(({end}) => end !== null).reverse()];
}

export function incidentEntry(incident, status) {
  const {kind, host, start, end, summary, releases, causes, isStale} = incident;
  const commonest = causes.toSorted((a, b) => b.count - a.count).slice(0, CAUSES_LISTED);
  return html("article", {"data-key": `${host} ${kind} ${start}`},
    html("div", {class: "facts"},
      html("b", {}, KINDS[kind], host && ` on ${host}`),
      end !== null ? badge("ended") : isStale ? badge("not known to have ended", "warn")
        : incident.latest === start ? badge("recent", "warn") : badge("ongoing", "bad"),
      html("span", {}, summary)),
    html("p", {}, period(incident, status.time), releases.length > 0 && ", on ",
      releases.flatMap((release, i) =>
        [i > 0 && " and ", html("code", {title: release.directory}, releaseName(release))]),
      !host && circumstance(incident, status.rollouts)),
    causes.length > 0 && html("ul", {}, commonest.map(cause => html("li", {"data-key": `${cause.text} ${cause.release?.revision}`},
      `${count(cause.count)} × ${cause.text} `,
      html("small", {}, `last at ${clock(cause.latest)}`, cause.worker && `, in ${cause.worker}`,
        releases.length > 1 && cause.release && `, on ${releaseName(cause.release)}`),
      traceback(cause.traceback)))));
}

function period({start, latest, end}, now) {
  if (latest === start) return `At ${clock(start)}, ${age(now - start)} ago`;
  if (end === null) return `Since ${clock(start)}, for ${age(now - start)}`;
  return `From ${clock(start)} to ${clock(end)}, ${age(now - end)} ago`;
}

// A deploy just before it is the first suspect.
function circumstance({start}, rollouts) {
  const last = rollouts.findLast(rollout => rollout.requested <= start + 1 && rollout.state !== "failed");
  if (!last || last.kind === "start" || start - last.requested > SUSPECT_SECONDS) return null;
  const delay = start - last.requested < 2 ? "with" : `${age(start - last.requested)} after`;
  return `. It began ${delay} the ${last.kind} of ${clock(last.requested)}`;
}

// "errors and crashes", if that release has had any.
export function troubleWith(release, status) {
  const isIt = other => other.directory === release.directory && other.revision === release.revision;
  if (status.release && isIt(status.release)) return "";  // the name does not tell them apart
  const kinds = allIncidents(status).filter(({releases}) => releases.some(isIt)).map(({kind}) => kind);
  return [...new Set(kinds)].join(" and ");
}

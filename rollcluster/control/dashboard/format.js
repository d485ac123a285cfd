// Figures, times and states as the page words them.

import {html} from "./dom.js";

export const count = n => Math.round(n).toLocaleString("en");
export const counted = (n, one, many = `${one}s`) => `${count(n)} ${n === 1 ? one : many}`;
export const megabytes = bytes => `${(bytes / 2 ** 20).toFixed(1)} MB`;
export const sum = (items, field) => items.reduce((total, item) => total + item[field], 0);

// Keeps two digits of a small figure, so that a little never reads as nothing.
export const figure = n => n >= 100 ? count(n) : String(Number(n.toPrecision(2)));

export const percent = share => `${figure(100 * share)}%`;

export function duration(seconds) {
  if (seconds >= 120) return age(seconds);
  return seconds >= 1 ? `${figure(seconds)} s` : `${figure(seconds * 1000)} ms`;
}

export function age(seconds) {
  const units = [["d", 86400], ["h", 3600], ["min", 60]];
  const [unit, length] = units.find(([, length]) => seconds >= 2 * length) ?? ["s", 1];
  return `${count(Math.max(seconds, 0) / length)} ${unit}`;
}

export const timeOfDay = moment => new Date(moment * 1000).toLocaleTimeString("en-GB");

// With the date, unless it is today.
export function clock(moment) {
  const date = new Date(moment * 1000);
  if (date.toDateString() === new Date().toDateString()) return timeOfDay(moment);
  return `${date.toLocaleDateString("en-GB", {day: "numeric", month: "short"})} ${timeOfDay(moment)}`;
}

export function releaseName({revision, directory}) {
  const name = revision ?? directory.split("/").at(-1);
  return name.replace(/^([0-9a-f]{12})[0-9a-f]{28,}/, "$1");
}

export function releaseIdentity(release) {
  return release.revision ? `${releaseName(release)} in ${release.directory}` : release.directory;
}

// Of clusters, workers, services and rollouts. Any other state is shown in grey.
const TONES = {
  serving: "good", complete: "good",
  reloading: "busy", restarting: "busy", running: "busy", queued: "busy", booting: "busy",
  starting: "warn", stopping: "warn", degraded: "warn", partial: "warn",
  down: "bad", failed: "bad",
};
export const toneOf = state => TONES[state] ?? "";
export const badge = (text, tone = toneOf(text)) => html("span", {class: `state ${tone}`}, text);

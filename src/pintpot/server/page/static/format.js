// Numbers as people read them.

export const count = (number) => Math.round(number).toLocaleString("en");

export const rate = (perSecond) => (perSecond < 100 ? perSecond.toFixed(1) : count(perSecond));

export function bytes(size) {
  if (size >= 2 ** 30) return `${(size / 2 ** 30).toFixed(1)} GiB`;
  return size >= 2 ** 20 ? `${count(size / 2 ** 20)} MiB` : `${count(size / 2 ** 10)} KiB`;
}

export function duration(ms) {
  const seconds = Math.max(Math.round(ms / 1000), 1);
  if (seconds < 90) return `${seconds} s`;
  const minutes = Math.round(seconds / 60);
  return minutes < 90 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

// PSNR against the true SNR, for one image and one system with every other setting fixed.

/** The slider's range, in coarse-to-fine order of transmission. */
const SNR_GRID_DB = [0, 20, -10, 10, 30, -5, 5, 15, -15, 25];
/** The outage threshold is bisected to this resolution. */
const THRESHOLD_RESOLUTION_DB = 1;

const buildCurveKey = ({ snr, ...otherFlags }) => JSON.stringify(otherFlags);

export class Curve {
  #pointsBySnr = new Map(); // null where the link rejected the request

  constructor(image, flags) {
    this.image = image;
    this.flags = flags;
  }

  /** Whether a transmission of `image` with `flags` is a point of this curve. */
  matchesRequest(image, flags) {
    return image === this.image && buildCurveKey(flags) === buildCurveKey(this.flags);
  }

  addPoint({ snr_db, psnr_db, outage }) {
    this.#pointsBySnr.set(snr_db, { snr_db, psnr_db, outage });
  }

  skipPoint(snr) {
    this.#pointsBySnr.set(snr, null);
  }

  get points() {
    return [...this.#pointsBySnr.values()].filter(Boolean).sort((a, b) => a.snr_db - b.snr_db);
  }

  /** The SNR to send next, or undefined when the curve is complete. */
  get nextSnr() {
    const { points } = this;
    const midpoints = points.slice(1).flatMap((high, index) => {
      const low = points[index];
      const needsBisection =
        low.outage !== high.outage && high.snr_db - low.snr_db > THRESHOLD_RESOLUTION_DB;
      return needsBisection ? [Math.round(low.snr_db + high.snr_db) / 2] : [];
    });
    return [...SNR_GRID_DB, ...midpoints].find((snr) => !this.#pointsBySnr.has(snr));
  }
}

// The HTTP client of ../../app.py. A `signal` parameter is an AbortSignal that cancels the request.

/** The delay between attempts to reach the web server or the link while it is down. */
export const RETRY_INTERVAL_MS = 1000;

/**
 * `kind` is "setting" (an invalid value), "refused" (by a system or the image decoder) or "down".
 * For "setting", `settings` names the flags that cause the error.
 */
export class ApiError extends Error {
  constructor({ kind, message, settings = [] }) {
    super(message);
    this.kind = kind;
    this.settings = settings;
  }
}

async function sendRequest(path, parseResponse, { body, signal } = {}) {
  try {
    const response = await fetch(`api/${path}`, { method: body ? "POST" : "GET", body, signal });
    if (response.ok) return await parseResponse(response);
    throw new ApiError(await response.json());
  } catch (error) {
    signal?.throwIfAborted();
    if (error instanceof ApiError) throw error;
    const message = "the web server, hana-client web, is down or cannot be reached";
    throw new ApiError({ kind: "down", message });
  }
}

const parseJson = (response) => response.json();

/** Split a response into its JSON prefix and the image file that follows. */
async function parseImageResponse(response) {
  const blob = await response.blob();
  const imageOffset = Number(response.headers.get("Facts-Length"));
  const metadata = JSON.parse(await blob.slice(0, imageOffset).text());
  return { metadata, blob: blob.slice(imageOffset, blob.size, metadata.media_type) };
}

/** Call `request` until the server is up, passing each "down" error to `onDown`. */
export async function retryWhileDown(request, onDown) {
  for (;;) {
    try {
      return await request();
    } catch (error) {
      if (error.kind !== "down") throw error;
      onDown(error);
    }
    await new Promise((resolve) => setTimeout(resolve, RETRY_INTERVAL_MS));
  }
}

/** Get the channel models' names and the file size limit. This needs no link. */
export const getServerInfo = () => sendRequest("about", parseJson);

/** Get the link's systems, version and device. Fails unless all three services are up. */
export const getLinkInfo = () => sendRequest("link", parseJson);

/** Convert an image file to a PNG of the pixels that the transmitter would decode from it. */
export const convertToPng = (name, body, signal) =>
  sendRequest(`picture?${new URLSearchParams({ name })}`, parseImageResponse, { body, signal });

const buildQuery = (image, flags) => new URLSearchParams({ ...flags, name: image.name });

/** Transmit `image`, and get the metrics, the command, the plots' data and the received image. */
export const sendImage = (image, flags, signal) =>
  sendRequest(`send?${buildQuery(image, flags)}`, parseImageResponse, { body: image.file, signal });

/** Transmit `image`, and get only the metrics. */
export const scoreImage = (image, flags, signal) =>
  sendRequest(`score?${buildQuery(image, flags)}`, parseJson, { body: image.file, signal });

/** For each set of flags in `candidates`, get the ApiError that sending would raise, or null. */
export async function checkFlags({ width, height }, candidates, signal) {
  const options = { body: JSON.stringify(candidates), signal };
  const errors = await sendRequest(`check?width=${width}&height=${height}`, parseJson, options);
  return errors.map((error) => error && new ApiError(error));
}

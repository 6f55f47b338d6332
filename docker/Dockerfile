ARG BASE=docker.io/library/python:3.14-slim-trixie
FROM ${BASE}

# PyTorch's CPU build keeps the image small. docker/compose.gpu.yaml selects the CUDA build.
ARG TORCH="torch==2.16.0 --index-url https://download.pytorch.org/whl/cpu"
RUN python3 -m venv /opt/hana && /opt/hana/bin/pip install --no-cache-dir ${TORCH}
ENV PATH=/opt/hana/bin:$PATH

COPY . /tmp/source
# Git on Windows may have given the script CRLF line endings, which sh cannot read.
RUN pip install --no-cache-dir "/tmp/source[sionna]" \
    && tr -d '\r' < /tmp/source/docker/as-directory-owner > /usr/local/bin/as-directory-owner \
    && chmod 755 /usr/local/bin/as-directory-owner \
    && rm -r /tmp/source && useradd --uid 10001 --create-home hana

USER 10001
WORKDIR /home/hana
# Only /tmp may be writable, and Matplotlib needs a cache.
ENV MPLCONFIGDIR=/tmp/matplotlib
# A service listens only after its warm-up. This check also works with TLS, and needs no Python.
HEALTHCHECK --interval=10s --timeout=8s --start-period=180s \
    CMD ["bash", "-c", ": < /dev/tcp/127.0.0.1/${HANA_PORT:-50051}"]
CMD ["hana-server", "up"]

# mmserve for a CPU. See docs/install.md.

# The full image has the C compiler that the kernels need.
FROM python:3.11-bookworm AS build
# The address of an index of torch's CPU builds. Without it, pip takes a CUDA build of several GB.
ARG TORCH_INDEX
RUN python3 -m venv /opt/mmserve \
    && /opt/mmserve/bin/pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch==2.13.0
COPY . /tmp/mmserve
RUN /opt/mmserve/bin/pip install --no-cache-dir /tmp/mmserve

FROM python:3.11-slim-bookworm
COPY --from=build /opt/mmserve /opt/mmserve
EXPOSE 8000
ENTRYPOINT ["/opt/mmserve/bin/mmserve"]
CMD ["--help"]

# From the repository's root: docker build -f deploy/Dockerfile -t daskdep .
FROM python:3.14-slim

COPY pyproject.toml README.md /source/
COPY daskdep /source/daskdep
COPY workers /source/workers
COPY storage /source/storage
RUN pip install --no-cache-dir /source && rm -r /source && useradd --create-home --uid 1000 daskdep

# Dask's default trim threshold makes every temporary array page-fault; see docs/deployment.md.
ENV MALLOC_TRIM_THRESHOLD_=67108864 MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_ARENA_MAX=1

USER 1000
WORKDIR /home/daskdep
CMD ["daskdep", "--help"]

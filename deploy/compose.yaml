# A scheduler, two workers and an S3 store, published on loopback only. See docs/deployment.md.
name: daskdep

x-credentials: &credentials
  AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?choose a key for the store}
  AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?choose a secret for the store}

x-dask: &dask
  image: daskdep
  user: ${OWNER:?set to the user id that owns deploy/tls}
  working_dir: /tmp
  volumes:
    - ./tls:/tls:ro
    - ./dask-tls.yaml:/etc/dask/tls.yaml:ro
  restart: unless-stopped

services:
  scheduler:
    <<: *dask
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command: [dask, scheduler, --protocol, tls, --port, "8786", --dashboard-address, ":8787"]
    ports:
      - 127.0.0.1:8786:8786
      - 127.0.0.1:8787:8787

  worker:
    <<: *dask
    pull_policy: never
    command: [dask, worker, "tls://scheduler:8786", --nthreads, "1", --memory-limit, 4GB, --no-dashboard]
    environment:
      <<: *credentials
      AWS_ENDPOINT_URL: http://store:8333
    depends_on: [scheduler, store]
    deploy:
      replicas: 2

  store:
    image: chrislusf/seaweedfs:4.18
    command: [server, -dir=/data, -ip=127.0.0.1, -ip.bind=127.0.0.1, -s3, -s3.ip.bind=0.0.0.0, -s3.port.iceberg=0]
    environment: *credentials
    ports:
      - 127.0.0.1:8333:8333
    volumes:
      - objects:/data
    restart: unless-stopped

volumes:
  objects:

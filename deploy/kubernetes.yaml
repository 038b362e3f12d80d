# A cluster for the Dask Kubernetes operator. docs/deployment.md makes the objects that it names.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: daskdep
spec:
  scheduler:
    spec:
      securityContext: &unprivileged { runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000 }
      containers:
        - name: scheduler
          image: daskdep
          imagePullPolicy: IfNotPresent
          args: [dask, scheduler, --protocol, tls, --port, "8786", --dashboard-address, ":8787"]
          ports:
            - { name: tcp-comm, containerPort: 8786, protocol: TCP }
            - { name: http-dashboard, containerPort: 8787, protocol: TCP }
          readinessProbe:
            httpGet: { port: http-dashboard, path: /health }
          volumeMounts: &mounts
            - { name: tls, mountPath: /tls, readOnly: true }
            - { name: settings, mountPath: /etc/dask, readOnly: true }
      volumes: &volumes
        - { name: tls, secret: { secretName: daskdep-tls } }
        - { name: settings, configMap: { name: daskdep-settings } }
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: daskdep
        dask.org/component: scheduler
      ports:
        - { name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP }
        - { name: http-dashboard, port: 8787, targetPort: http-dashboard, protocol: TCP }
  worker:
    replicas: 4
    spec:
      securityContext: *unprivileged
      containers:
        - name: worker
          image: daskdep
          imagePullPolicy: IfNotPresent
          # The address that the operator provides is a tcp:// one, so name the scheduler here.
          args: [dask, worker, "tls://daskdep-scheduler:8786", --name, $(DASK_WORKER_NAME), --nthreads, "1", --no-dashboard]
          envFrom:
            - secretRef: { name: daskdep-store }
          resources:
            requests: { cpu: "1", memory: 4Gi }
            limits: { memory: 4Gi }
          volumeMounts: *mounts
      volumes: *volumes

# A replica keeps its name, and the volume with its downloaded models, wherever it is scheduled.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ws-host
spec:
  serviceName: ws-host-replicas
  # Each needs a Service below, an address in router.yaml and a line in haproxy.cfg.
  replicas: 2
  podManagementPolicy: Parallel
  # Time for the routers to see that one replica is back before the next one stops.
  minReadySeconds: 10
  selector:
    matchLabels: {app: ws-host}
  template:
    metadata:
      labels: {app: ws-host}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Longer than server.drain_timeout_s.
      terminationGracePeriodSeconds: 630
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: ws-host
          image: ws-host
          args: [serve, --config, /etc/ws-host/server.yaml]
          env:
            # Without it, each replica would make a key of its own.
            - name: WS_HOST_API_KEY
              valueFrom:
                secretKeyRef: {name: ws-host-keys, key: api}
            - name: WS_HOST_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: ws-host-keys, key: admin, optional: true}
            # For memory.url in server.yaml.
            - name: WS_MEMORY_URL
              valueFrom:
                secretKeyRef: {name: ws-host-keys, key: memory, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          # Half an hour to download and load the model.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # Only a restart mends an engine that has stopped.
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          # For a GPU, add `limits: {nvidia.com/gpu: 1}`.
          resources:
            requests: {cpu: "2", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/ws-host}
            - {name: guests, mountPath: /guests}
            - {name: config, mountPath: /etc/ws-host, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: guests
          persistentVolumeClaim: {claimName: ws-host-guests}
        - name: config
          configMap: {name: ws-host-config}
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 30Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ws-host
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: ws-host}
---
apiVersion: v1
kind: Service
metadata:
  name: ws-host-replicas
spec:
  clusterIP: None
  selector: {app: ws-host}
  ports:
    - {name: http, port: 8000}
---
# A Service for each replica gives it an address that outlasts its pod.
apiVersion: v1
kind: Service
metadata:
  name: ws-host-0
spec:
  selector: {statefulset.kubernetes.io/pod-name: ws-host-0}
  ports:
    - {name: http, port: 8000}
---
apiVersion: v1
kind: Service
metadata:
  name: ws-host-1
spec:
  selector: {statefulset.kubernetes.io/pod-name: ws-host-1}
  ports:
    - {name: http, port: 8000}

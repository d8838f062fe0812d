# HAProxy with deploy/haproxy.cfg. The routers share no state, and agree on each conversation's replica.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ws-host-router
spec:
  replicas: 2
  selector:
    matchLabels: {app: ws-host-router}
  template:
    metadata:
      labels: {app: ws-host-router}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The image's stop signal lets running requests finish.
      terminationGracePeriodSeconds: 630
      securityContext:
        runAsNonRoot: true
        runAsUser: 99
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: haproxy
          image: haproxy:2.6
          args: [haproxy, -f, /etc/haproxy/haproxy.cfg]
          env:
            - {name: WS_LISTEN, value: ":8080"}
            - {name: WS_REPLICA_1, value: "ws-host-0:8000"}
            - {name: WS_REPLICA_2, value: "ws-host-1:8000"}
          ports:
            - {name: http, containerPort: 8080}
          readinessProbe:
            tcpSocket: {port: http}
          lifecycle:
            # Keeps listening until the Service has stopped sending connections.
            preStop:
              exec:
                command: [sleep, "10"]
          resources:
            requests: {cpu: 250m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/haproxy, readOnly: true}
      volumes:
        - name: config
          configMap: {name: ws-host-router}
---
# Clients, or an Ingress, connect here.
apiVersion: v1
kind: Service
metadata:
  name: ws-host
spec:
  selector: {app: ws-host-router}
  ports:
    - {name: http, port: 80, targetPort: http}

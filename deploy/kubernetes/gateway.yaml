apiVersion: apps/v1
kind: Deployment
metadata: {name: handrail-gateway}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: handrail-gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: handrail-gateway}
    spec:
      containers:
        - name: handrail
          command: [handrail, serve, --host, 0.0.0.0, --port, "8321"]
          ports:
            - {name: http, containerPort: 8321}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 8
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]} # Until the Service has stopped sending to it.
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 1Gi}
          volumeMounts:
            - {name: state, mountPath: /srv/project/.handrail}
            - name: signing-key
              mountPath: /srv/project/.handrail/signing.key
              subPath: signing.key
              readOnly: true
      volumes:
        - {name: state, emptyDir: {}}
        - name: signing-key
          secret: {secretName: handrail-signing-key, defaultMode: 288} # 0440
---
apiVersion: v1
kind: Service
metadata: {name: handrail-gateway}
spec:
  selector: {app.kubernetes.io/name: handrail-gateway}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: handrail-gateway}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: handrail-gateway}

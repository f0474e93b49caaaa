apiVersion: v1
kind: Service
metadata:
  name: server
spec:
  clusterIP: 10.96.0.80
  selector: {app: server}
  ports:
    - {port: 80, targetPort: 8080}

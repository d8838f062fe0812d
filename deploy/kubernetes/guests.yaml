# The one guests folder that every replica mounts. Its storage class must allow ReadWriteMany, as NFS does.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: ws-host-guests
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Gi}

apiVersion: v2
name: shuntly
description: A memcached proxy, with cache nodes that it finds by SRV records
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.26.0-0"
keywords: [memcached, proxy, cache]

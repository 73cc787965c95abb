package main

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	hubv1 "github.com/latch-policy/latch/api/hub/v1"
	"github.com/latch-policy/latch/api/policy/v1alpha1"
	"github.com/latch-policy/latch/conformance/internal/bigcluster"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// summaries returns, by node, ten connections for each workload and a denial for each namespace.
func summaries(cluster *bigcluster.Cluster) (byNode map[string][]v1alpha1.Connection, namespaces int) {
	workloads, nodeOf := map[string]map[string]bool{}, map[string]string{}
	cluster.Objects(func(object runtime.Object) {
		if pod, ok := object.(*corev1.Pod); ok && pod.Spec.NodeName != bigcluster.LocalNode {
			if workloads[pod.Namespace] == nil {
				workloads[pod.Namespace], nodeOf[pod.Namespace] = map[string]bool{}, pod.Spec.NodeName
			}
			// Few nodes then speak for all namespaces.
			workloads[pod.Namespace][pod.Spec.ServiceAccountName], nodeOf[pod.Namespace] = true, min(nodeOf[pod.Namespace], pod.Spec.NodeName)
		}
	})
	byNode = map[string][]v1alpha1.Connection{}
	for namespace, names := range workloads {
		c := v1alpha1.Connection{Protocol: "TCP", Count: 100}
		for name := range names {
			for n := range int32(10) {
				c.From, c.To = v1alpha1.End{Namespace: namespace, Workload: "Deployment/" + name}, v1alpha1.End{Namespace: "backend", Workload: fmt.Sprint("StatefulSet/store-", n)}
				c.Service, c.Port, c.Verdict = fmt.Sprint("backend/store-", n), 5000+n, v1alpha1.VerdictAllow
				c.Egress = &v1alpha1.Decision{Verdict: c.Verdict, Policy: "NetworkPolicy/" + name, Rule: &n}
				byNode[nodeOf[namespace]] = append(byNode[nodeOf[namespace]], c)
			}
		}
		c.Port, c.Verdict, c.Egress = 22, v1alpha1.VerdictDeny, &v1alpha1.Decision{Verdict: v1alpha1.VerdictDeny, IsolatedBy: []string{"NetworkPolicy/policy-0"}}
		byNode[nodeOf[namespace]] = append(byNode[nodeOf[namespace]], c)
	}
	return byNode, len(workloads)
}

// storedReports returns each report's resource version, and their size as etcd holds them.
func (r hubRig) storedReports() (versions map[string]string, bytes int) {
	text := must.Get(r.plane.admin.RESTClient().Get().AbsPath("/apis", v1alpha1.APIVersion, "trafficreports").DoRaw(context.Background()))
	var list metav1.PartialObjectMetadataList
	must.NoError(r.rig.t, json.Unmarshal(text, &list))
	versions = map[string]string{}
	for _, report := range list.Items {
		versions[report.Namespace] = report.ResourceVersion
	}
	return versions, len(text)
}

// reportRows fill every namespace's report. A new leader then spreads its hourly writes, while the same traffic goes on.
func reportRows(t lab.T) []row {
	r := newHubRig(t, size(bigcluster.Size{Pods: 50_000, Namespaces: 5000, Nodes: 300}, tinyCluster))
	r.startHub()
	byNode, namespaces := summaries(r.cluster)
	send := func() {
		for node, connections := range byNode {
			ctx, conn := r.dial(context.Background(), node)
			must.Get(hubv1.NewHubServiceClient(conn).Hello(ctx, &hubv1.HelloRequest{})) // an unknown caller may send only a little
			for len(connections) > 0 {
				n := min(len(connections), hubv1.MaxConnections)
				must.Get(hubv1.NewReportServiceClient(conn).Report(ctx, &hubv1.ReportRequest{Connections: must.Get(json.Marshal(connections[:n]))}))
				connections = connections[n:]
			}
			conn.Close()
		}
	}
	send()
	must.Within(t, 10*must.Patience(), func() error {
		time.Sleep(size(20*time.Second, time.Second))
		if versions, _ := r.storedReports(); len(versions) < namespaces {
			return fmt.Errorf("%d of %d namespaces have a report", len(versions), namespaces)
		}
		return nil
	})
	r.startHub()
	before, _ := r.storedReports()
	began := time.Now()
	send()
	time.Sleep(time.Until(began.Add(size(40*time.Second, time.Second))))
	after, bytes := r.storedReports()
	var writes float64
	for namespace, version := range after {
		if version != before[namespace] {
			writes++
		}
	}
	writes /= time.Since(began).Seconds()
	return []row{
		{fmt.Sprintf("TrafficReports of %s namespaces, under steady traffic", thousands(namespaces)), fmt.Sprintf("%.1f writes a second", writes), "", atMost(writes, 10, "")},
		{"Their size in all", fmt.Sprintf("%.0f MB", float64(bytes)/1e6), fmt.Sprintf("%d MB if all were full", namespaces*16/1000), atMost(float64(bytes)/1e6, 200, "MB")},
	}
}

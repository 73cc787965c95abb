// Command kuberouter runs kube-router's network policy controller alone, as k3s
// does. Like k3s, it leaves its rules behind when it ends.
package main

import (
	"flag"
	"log"
	"sync"

	"github.com/cloudnativelabs/kube-router/v2/pkg/controllers/netpol"
	"github.com/cloudnativelabs/kube-router/v2/pkg/healthcheck"
	"github.com/cloudnativelabs/kube-router/v2/pkg/options"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/clientcmd"
)

var (
	kubeconfig = flag.String("kubeconfig", "", "the kubeconfig of the cluster; the host's name is the node's")
	services   = flag.String("services", "", "the IPv4 range of Services")
)

func main() {
	flag.Parse()
	log.Fatal(run())
}

func run() error {
	restConfig, err := clientcmd.BuildConfigFromFlags("", *kubeconfig)
	if err != nil {
		return err
	}
	client, err := kubernetes.NewForConfig(restConfig)
	if err != nil {
		return err
	}
	core := client.CoreV1().RESTClient()
	pods, namespaces := follow(core, "pods", &corev1.Pod{}), follow(core, "namespaces", &corev1.Namespace{})
	policies := follow(client.NetworkingV1().RESTClient(), "networkpolicies", &networkingv1.NetworkPolicy{})

	config := options.NewKubeRouterConfig()
	// As on k3s by default. With IPv6, this version writes rules for ipsets that it has not made.
	config.EnableIPv4, config.ClusterIPCIDRs = true, []string{*services}
	iptables, ipsets, err := netpol.NewIPTablesHandlers(config)
	if err != nil {
		return err
	}
	controller, err := netpol.NewNetworkPolicyController(client, config, pods, policies, namespaces, new(sync.Mutex), iptables, ipsets)
	if err != nil {
		return err
	}
	for informer, handler := range map[cache.SharedIndexInformer]cache.ResourceEventHandler{
		pods: controller.PodEventHandler, namespaces: controller.NamespaceEventHandler, policies: controller.NetworkPolicyEventHandler,
	} {
		if _, err := informer.AddEventHandler(handler); err != nil {
			return err
		}
	}

	heartbeats := make(chan *healthcheck.ControllerHeartbeat)
	var running sync.WaitGroup
	running.Add(1)
	go controller.Run(heartbeats, wait.NeverStop, &running)
	for {
		<-heartbeats
	}
}

// follow returns an informer once it has its objects.
func follow(client cache.Getter, resource string, example runtime.Object) cache.SharedIndexInformer {
	source := cache.NewListWatchFromClient(client, resource, corev1.NamespaceAll, fields.Everything())
	informer := cache.NewSharedIndexInformer(source, example, 0, cache.Indexers{cache.NamespaceIndex: cache.MetaNamespaceIndexFunc})
	go informer.Run(wait.NeverStop)
	cache.WaitForCacheSync(wait.NeverStop, informer.HasSynced)
	return informer
}

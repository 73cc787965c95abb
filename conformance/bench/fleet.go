package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"io"
	"maps"
	"math/rand/v2"
	"net"
	"net/netip"
	"os/exec"
	"sync"
	"syscall"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"

	hubv1 "github.com/latch-policy/latch/api/hub/v1"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

// A fleet is a real hub, and clients that do on the network what daemons do. All are on one host.
type fleet struct {
	t       lab.T
	lab     *lab.Lab
	plane   *realPlane
	host    *lab.Host
	address string
	hub     *lab.Process
	roots   *x509.CertPool
	tokens  sync.Map // by node
	// batches has the versions in each batch, by its bytes. One client decodes it for all.
	batches sync.Map

	mu sync.Mutex
	// heard has, for each client, when it had each version of the pods.
	heard [][]arrivalAt
}

type arrivalAt struct {
	version uint64
	at      time.Time
}

func newFleet(t lab.T, l *lab.Lab, plane *realPlane) *fleet {
	f := &fleet{t: t, lab: l, plane: plane, host: l.NewHost("fleet")}
	f.address = netip.AddrPortFrom(plane.connect(f.host), 9848).String()
	lab.Build(t, lab.LatchHub)
	return f
}

// startHub starts or restarts the hub, and returns once it leads.
func (f *fleet) startHub() {
	if f.hub != nil {
		must.NoError(f.t, f.hub.End(syscall.SIGTERM))
	}
	f.hub = f.lab.Spawn(f.host, exec.Command(lab.Build(f.t, lab.LatchHub), "--kubeconfig", f.plane.kubeconfigOf(hubv1.Name), "--listen", f.address, "--rebalance-interval=24h"))
	must.Within(f.t, 10*must.Patience(), func() error {
		time.Sleep(100 * time.Millisecond)
		published, err := f.plane.admin.CoreV1().ConfigMaps("kube-system").Get(context.Background(), hubv1.Name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		f.roots = x509.NewCertPool()
		for _, text := range published.Data {
			f.roots.AppendCertsFromPEM([]byte(text))
		}
		ctx, conn := f.dial(context.Background(), "node1")
		defer conn.Close()
		_, err = hubv1.NewReportServiceClient(conn).Report(ctx, &hubv1.ReportRequest{Connections: []byte("[]")})
		return err
	})
}

func (f *fleet) connect(_ context.Context, network, address string) (conn net.Conn, err error) {
	err = f.host.Do(func() error { conn, err = net.Dial(network, address); return err })
	return conn, err
}

// dial connects to the hub with a node's token.
func (f *fleet) dial(ctx context.Context, node string) (context.Context, *grpc.ClientConn) {
	token, known := f.tokens.Load(node)
	if !known {
		request := &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{
			Audiences: []string{hubv1.Name}, BoundObjectRef: &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Node", Name: node},
		}}
		token = must.Get(f.plane.admin.CoreV1().ServiceAccounts("kube-system").CreateToken(ctx, hubv1.DaemonAccount, request, metav1.CreateOptions{})).Status.Token
		f.tokens.Store(node, token)
	}
	conn := must.Get(grpc.NewClient("passthrough:///"+f.address,
		grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) { return f.connect(ctx, "tcp", address) }),
		grpc.WithTransportCredentials(credentials.NewTLS(&tls.Config{RootCAs: f.roots, ServerName: hubv1.Name}))))
	return metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+token.(string)), conn
}

// join returns once a node's client has the whole cluster. It then follows the feed, acknowledges
// policies, watches its own pods at the API server and checks that it answers, until t ends.
func (f *fleet) join(t lab.T, node string, heartbeat time.Duration) {
	ctx, cancel := context.WithCancel(context.Background())
	ctx, conn := f.dial(ctx, node)
	t.Cleanup(func() { cancel(); conn.Close() })
	own, api := f.watchPods(ctx, "spec.nodeName="+node)
	feed := must.Get(hubv1.NewFeedServiceClient(conn).Follow(ctx, &hubv1.FollowRequest{}))
	acks := must.Get(hubv1.NewStatusServiceClient(conn).Acknowledge(ctx))
	f.mu.Lock()
	index := len(f.heard)
	f.heard = append(f.heard, nil)
	f.mu.Unlock()

	versions, acknowledged, current := map[string]uint64{}, time.Time{}, false
	next := func() error {
		message, err := feed.Recv()
		if err != nil {
			return err
		}
		now, moved := time.Now(), f.versionsIn(message)
		maps.Copy(versions, moved)
		if version, ok := moved["Pod"]; ok {
			f.mu.Lock()
			f.heard[index] = append(f.heard[index], arrivalAt{version, now})
			f.mu.Unlock()
		}
		current = current || message.Current
		if _, policy := moved["NetworkPolicy"]; !current || !policy && now.Sub(acknowledged) < hubv1.AcknowledgeInterval-hubv1.FeedInterval {
			return nil
		}
		acknowledged = now
		return acks.Send(&hubv1.AcknowledgeRequest{Versions: versions, Degraded: &hubv1.DegradedPolicies{}})
	}
	for !current {
		must.NoError(t, next())
	}
	go func() {
		var err error
		for err == nil {
			err = next()
		}
		if ctx.Err() == nil {
			t.Errorf("the feed of %s ended: %v", node, err)
		}
	}()
	go func() { _, _ = io.Copy(io.Discard, own) }()
	go func() {
		for time.Sleep(rand.N(heartbeat)); ctx.Err() == nil; time.Sleep(heartbeat) {
			api.CoreV1().RESTClient().Get().AbsPath("/apis/latch-policy.github.io").Do(ctx)
		}
	}()
}

func (f *fleet) versionsIn(message *hubv1.FollowResponse) map[string]uint64 {
	if known, ok := f.batches.Load(string(message.Batch)); ok {
		return known.(map[string]uint64)
	}
	versions := map[string]uint64{}
	for _, section := range must.Get(message.Expand()).Sections {
		versions[section.Kind] = section.Version
	}
	f.batches.Store(string(message.Batch), versions)
	return versions
}

// watchPods follows pods from now on, on a connection of its own, with a daemon's rights.
func (f *fleet) watchPods(ctx context.Context, fieldSelector string) (io.Reader, *kubernetes.Clientset) {
	config := must.Get(f.plane.Config("system:serviceaccount:kube-system:"+hubv1.DaemonAccount, "system:serviceaccounts:kube-system"))
	config.ContentType, config.Dial = runtime.ContentTypeProtobuf, f.connect
	api := kubernetes.NewForConfigOrDie(config)
	now := must.Get(api.CoreV1().Pods("none").List(ctx, metav1.ListOptions{})).ResourceVersion
	request := api.CoreV1().RESTClient().Get().Resource("pods").Param("watch", "true").Param("resourceVersion", now).Param("fieldSelector", fieldSelector)
	return must.Get(request.Stream(ctx)), api
}

package admin_test

import (
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	healthv1 "google.golang.org/grpc/health/grpc_health_v1"
	reflectionv1 "google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/latch-policy/latch/api"
	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

const serviceName = "latch.admin.v1.AdminService"

func dial(t *testing.T, n *lab.Node) *grpc.ClientConn {
	conn, err := grpc.NewClient("unix://"+api.AdminSocket(n.RunDir), grpc.WithTransportCredentials(insecure.NewCredentials()))
	must.NoError(t, err)
	t.Cleanup(func() { conn.Close() })
	return conn
}

// This does what grpcurl does: it knows nothing that the daemon has not told it.
func TestTheAPICanBeUsedThroughReflection(t *testing.T) {
	t.Parallel()
	s := newShop(t)
	conn := dial(t, s.node)
	stream, err := reflectionv1.NewServerReflectionClient(conn).ServerReflectionInfo(t.Context())
	must.NoError(t, err)
	ask := func(req *reflectionv1.ServerReflectionRequest) *reflectionv1.ServerReflectionResponse {
		must.NoError(t, stream.Send(req))
		resp, err := stream.Recv()
		must.NoError(t, err)
		return resp
	}

	listed := ask(&reflectionv1.ServerReflectionRequest{MessageRequest: &reflectionv1.ServerReflectionRequest_ListServices{}})
	if !slices.ContainsFunc(listed.GetListServicesResponse().GetService(), func(s *reflectionv1.ServiceResponse) bool { return s.Name == serviceName }) {
		t.Fatalf("the services are %v", listed)
	}
	described := ask(&reflectionv1.ServerReflectionRequest{MessageRequest: &reflectionv1.ServerReflectionRequest_FileContainingSymbol{FileContainingSymbol: serviceName}})
	set := &descriptorpb.FileDescriptorSet{}
	for _, raw := range described.GetFileDescriptorResponse().GetFileDescriptorProto() {
		file := &descriptorpb.FileDescriptorProto{}
		must.NoError(t, proto.Unmarshal(raw, file))
		set.File = append(set.File, file)
	}
	files, err := protodesc.NewFiles(set)
	must.NoError(t, err)
	service, err := files.FindDescriptorByName(serviceName)
	must.NoError(t, err)
	method := service.(protoreflect.ServiceDescriptor).Methods().ByName("Explain")
	req, resp := dynamicpb.NewMessage(method.Input()), dynamicpb.NewMessage(method.Output())
	must.NoError(t, protojson.Unmarshal([]byte(`{"from": "shop/web", "to": "data/backend", "port": "4000"}`), req))
	must.NoError(t, conn.Invoke(t.Context(), "/"+serviceName+"/Explain", req, resp))
	if verdict := resp.Get(method.Output().Fields().ByName("verdict")).String(); verdict != "allow" {
		t.Errorf("the answer is %v", resp)
	}

	for _, name := range []string{"", serviceName} {
		health, err := healthv1.NewHealthClient(conn).Check(t.Context(), &healthv1.HealthCheckRequest{Service: name})
		if health.GetStatus() != healthv1.HealthCheckResponse_SERVING {
			t.Errorf("the health of %q is %v, %v", name, health, err)
		}
	}
	for port, want := range map[string]codes.Code{"80 shop/nobody": codes.NotFound, "eighty shop/web": codes.InvalidArgument} {
		port, from, _ := strings.Cut(port, " ")
		_, err := adminv1.NewAdminServiceClient(conn).Explain(t.Context(), &adminv1.ExplainRequest{From: from, To: "shop/web", Port: port})
		if status.Code(err) != want {
			t.Errorf("got %v, want %s", err, want)
		}
	}
	if info, err := os.Stat(api.AdminSocket(s.node.RunDir)); err != nil || info.Mode().Perm()&0o077 != 0 {
		t.Errorf("others can open the socket: %v, %v", info, err)
	}
}

func TestAFloodIsCountedAndAStuckReaderDelaysNothing(t *testing.T) {
	t.Parallel()
	s := newShop(t, "--flow-history", "64")
	_, err := adminv1.NewAdminServiceClient(dial(t, s.node)).StreamFlows(t.Context(), &adminv1.StreamFlowsRequest{Follow: true})
	must.NoError(t, err)

	const packets = 20000
	flood(t, s.untrusted, s.backend, packets)
	lab.Expect(t, lab.Allow(s.web, s.backend, lab.TCP(4000)))
	expectFlows(t, s.node, "--from shop/web", "allow egress web>backend 4000/TCP rule web[0]", "allow ingress web>backend 4000/TCP rule backend[1]")

	counters := s.node.Status().Counters
	if counters["denied"] != packets || counters["events_lost"] == 0 {
		t.Errorf("after %d denied packets the counters are %v", packets, counters)
	}
	ctl(t, s.node, "flows", 0, "records were lost")
	lab.Expect(t, lab.Allow(s.web, s.backend, lab.TCP(4000)))
	for _, recent := range []string{"--last=0", "--last=1"} {
		if out := s.node.Ctl("flows", recent); out.Code != 0 || out.Stderr != "" {
			t.Errorf("flows %s, which covers no loss: %s", recent, out)
		}
	}
	s.node.Stop()
}

func flood(t *testing.T, from, to *lab.Pod, packets int) {
	must.NoError(t, from.Do(func() error {
		conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(socket(to, 9)))
		if err != nil {
			return err
		}
		defer conn.Close()
		// Packets that wait for the gateway's address could be dropped uncounted.
		if result := (lab.Probe{From: from, To: from.Node.Addr(lab.IPv4), Port: lab.Ping}).Run(); result.Outcome != lab.Allowed {
			return fmt.Errorf("ping the node: %s", result.Outcome)
		}
		for ; packets > 0 && err == nil; packets-- {
			_, err = conn.Write([]byte("x"))
		}
		return err
	}))
}

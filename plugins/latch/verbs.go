package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/cni/pkg/types/create"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	cniv1 "github.com/latch-policy/latch/api/cni/v1"
)

func add(args *skel.CmdArgs) error {
	conf, err := parseConfig(args.StdinData)
	if err != nil {
		return err
	}
	result, err := conf.result()
	if err != nil {
		return err
	}
	if err := conf.checkOrigin(); err != nil {
		return err
	}
	pod := parseArgs(args.Args)
	request := &cniv1.AddRequest{
		Network: conf.Name, Attachment: attachment(args), Netns: args.Netns,
		PodNamespace: pod["K8S_POD_NAMESPACE"], PodName: pod["K8S_POD_NAME"], PodUid: pod["K8S_POD_UID"],
	}
	if request.PodNamespace == "" || request.PodName == "" {
		err = types.NewError(types.ErrInvalidEnvironmentVariables,
			"CNI_ARGS must name the pod, with K8S_POD_NAMESPACE and K8S_POD_NAME", "")
	} else {
		err = conf.callWithRetry(func(ctx context.Context, c cniv1.CNIServiceClient) error {
			_, err := c.Add(ctx, request)
			if status.Code(err) == codes.NotFound {
				return status.Error(codes.InvalidArgument, "CNI_NETNS: "+status.Convert(err).Message())
			}
			return err
		})
	}
	if err := conf.unlessDisabled(err); err != nil {
		return err
	}
	// The primary may have changed its settings during the wait for latchd.
	if err := conf.checkOrigin(); err != nil {
		return err
	}
	if _, err := os.Stdout.Write(result); err != nil {
		return types.NewError(types.ErrIOFailure, "cannot print the result", err.Error())
	}
	return nil
}

// del may fail: main turns that into a warning.
func del(args *skel.CmdArgs) error {
	conf, err := parseConfig(args.StdinData)
	if err != nil {
		return err
	}
	return conf.callOnce(func(ctx context.Context, c cniv1.CNIServiceClient) error {
		_, err := c.Del(ctx, &cniv1.DelRequest{Network: conf.Name, Attachment: attachment(args)})
		return err
	})
}

func check(args *skel.CmdArgs) error {
	conf, err := parseConfig(args.StdinData)
	if err != nil {
		return err
	}
	return conf.unlessDisabled(conf.callWithRetry(func(ctx context.Context, c cniv1.CNIServiceClient) error {
		_, err := c.Check(ctx, &cniv1.CheckRequest{Network: conf.Name, Attachment: attachment(args), Netns: args.Netns})
		return err
	}))
}

func gc(args *skel.CmdArgs) error {
	conf, err := parseConfig(args.StdinData)
	if err != nil {
		return err
	}
	request := &cniv1.GCRequest{Network: conf.Name}
	for _, a := range append(conf.ValidAttachments, conf.DraftAttachments...) {
		request.ValidAttachments = append(request.ValidAttachments, &cniv1.Attachment{ContainerId: a.ContainerID, Ifname: a.IfName})
	}
	return conf.unlessDisabled(conf.callOnce(func(ctx context.Context, c cniv1.CNIServiceClient) error {
		_, err := c.GC(ctx, request)
		return err
	}))
}

func attachment(args *skel.CmdArgs) *cniv1.Attachment {
	return &cniv1.Attachment{ContainerId: args.ContainerID, Ifname: args.IfName}
}

// parseArgs splits CNI_ARGS. Pairs meant for other plugins are not checked.
func parseArgs(text string) map[string]string {
	args := map[string]string{}
	for pair := range strings.SplitSeq(text, ";") {
		key, value, _ := strings.Cut(pair, "=")
		args[key] = value
	}
	return args
}

// result returns prevResult in the configuration's version. If it is in that
// version already, its bytes pass untouched: primaries keep data of their own there.
func (c *config) result() ([]byte, error) {
	undecodable := func(err error) error {
		return types.NewError(types.ErrDecodingFailure, fmt.Sprintf("network %q: cannot read prevResult", c.Name), err.Error())
	}
	var fields map[string]json.RawMessage
	if c.PrevResult != nil {
		if err := json.Unmarshal(c.PrevResult, &fields); err != nil {
			return nil, undecodable(err)
		}
	}
	if fields == nil {
		return nil, c.invalid("", errors.New(`there is no prevResult: put the entry in "plugins", after the plugin that makes the pod's interface`))
	}
	text := []byte(c.PrevResult)
	if fields["cniVersion"] == nil {
		// Neither can fail: one is a string and the other was just decoded.
		fields["cniVersion"], _ = json.Marshal(c.CNIVersion)
		text, _ = json.Marshal(fields)
	}
	result, err := create.CreateFromBytes(text)
	if err != nil {
		return nil, undecodable(err)
	}
	if result.Version() == c.CNIVersion {
		return text, nil
	}
	// The library's conversion would panic on these.
	var lists struct{ Interfaces, IPs, Routes []*json.RawMessage }
	if err := json.Unmarshal(text, &lists); err == nil && slices.Contains(slices.Concat(lists.Interfaces, lists.IPs, lists.Routes), nil) {
		return nil, undecodable(errors.New("a list holds null"))
	}
	result, err = result.GetAsVersion(c.CNIVersion)
	if err != nil {
		return nil, undecodable(err)
	}
	// The library prints a missing address or destination as "<nil>", which no runtime can read.
	text, err = json.Marshal(result)
	if err == nil {
		_, err = create.Create(c.CNIVersion, text)
	}
	if err != nil {
		return nil, undecodable(fmt.Errorf("as version %s: %w", c.CNIVersion, err))
	}
	return text, nil
}

package cli

import (
	"archive/tar"
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"errors"
	"io"
	"net/url"
	"os"
	"path"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/internal/printable"
)

func (a *app) bugreportCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "bugreport [FILE]",
		Short: "Write everything that the daemon knows to one archive",
		Long: `Write everything that the daemon knows to one .tar.gz, or with - to standard output.

It holds the status, endpoints, maps, connections, recent flows, the result of
verify, and the model: the names, labels and addresses of all pods, and all
policies. It holds no packet contents, pod specifications or secrets.`,
		Example: `  latchctl bugreport
  latchctl bugreport - > report.tar.gz`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			name := "latch-bugreport-" + time.Now().UTC().Format("20060102-150405") + ".tar.gz"
			if len(args) > 0 {
				name = args[0]
			}
			return a.bugreport(cmd.Context(), name)
		},
	}
}

type reportFile struct {
	name string
	data []byte
}

func (a *app) bugreport(ctx context.Context, name string) error {
	reports, askErr := askAll(ctx, a, func(d *daemon) ([]reportFile, error) { return a.report(ctx, d) })
	if len(reports) == 0 {
		return askErr
	}
	files := append(slices.Concat(reports...), reportFile{"latchctl-version.txt", []byte(a.version + "\n")})
	if askErr != nil {
		files = append(files, reportFile{"errors.txt", []byte(askErr.Error() + "\n")})
	}
	if name == "-" {
		if a.out.terminal() {
			return errors.New("will not write an archive to a terminal")
		}
		return errors.Join(writeArchive(a.out.w, files), askErr)
	}
	out, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	if err := errors.Join(writeArchive(out, files), out.Close()); err != nil {
		return errors.Join(err, os.Remove(name))
	}
	if a.format == formatJSON {
		a.out.document(map[string]string{"file": name})
	} else {
		a.out.linef("wrote %s", name)
	}
	return askErr
}

// report gathers one daemon's files. Apart from the status, a part that fails is
// replaced by its error, so that a faulty daemon still gives a report.
func (a *app) report(ctx context.Context, d *daemon) ([]reportFile, error) {
	status, err := d.Status(ctx, &adminv1.StatusRequest{})
	if err != nil {
		return nil, err
	}
	var files []reportFile
	dir := "node-" + url.PathEscape(cmp.Or(d.node, status.Node))
	add := func(name string, fill func(*printer) error) {
		var buf bytes.Buffer
		p := &printer{w: &buf}
		if err := errors.Join(fill(p), p.failure()); err != nil {
			files = append(files, reportFile{path.Join(dir, name+".error"), []byte(printable.Text(err.Error()) + "\n")})
		} else {
			files = append(files, reportFile{path.Join(dir, name), buf.Bytes()})
		}
	}
	answer := func(m proto.Message, err error) func(*printer) error {
		return func(p *printer) error { p.message(m); return err }
	}
	add("status.json", answer(status, nil))
	add("endpoints.json", answer(d.ListEndpoints(ctx, &adminv1.ListEndpointsRequest{})))
	add("maps.json", answer(d.ListMaps(ctx, &adminv1.ListMapsRequest{})))
	add("verify.json", answer(d.Verify(ctx, &adminv1.VerifyRequest{})))
	add("model.json", answer(d.GetModel(ctx, &adminv1.GetModelRequest{})))
	connections, err := a.connectionsOf(ctx, d, nil)
	add("conntrack.json", answer(&adminv1.ListConnectionsResponse{Connections: connections}, err))
	add("flows.jsonl", func(p *printer) error {
		ctx, cancel := context.WithTimeout(ctx, a.timeout)
		defer cancel()
		return a.streamFlows(ctx, d, &adminv1.StreamFlowsRequest{}, func(resp *adminv1.StreamFlowsResponse) {
			for _, flow := range resp.Flows {
				p.record(flow)
			}
		})
	})
	return files, nil
}

func writeArchive(w io.Writer, files []reportFile) error {
	zipped := gzip.NewWriter(w)
	archive := tar.NewWriter(zipped)
	for _, file := range files {
		header := &tar.Header{Name: path.Join("latch-bugreport", file.name), Mode: 0o600, Size: int64(len(file.data)), ModTime: time.Now()}
		if err := archive.WriteHeader(header); err != nil {
			return err
		}
		if _, err := archive.Write(file.data); err != nil {
			return err
		}
	}
	return errors.Join(archive.Close(), zipped.Close())
}

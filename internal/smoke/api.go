package smoke

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"time"
)

// apiServer is the little that the checks need of a Kubernetes client.
// kubectl takes an emulated guest many seconds to start.
type apiServer struct{ client *http.Client }

const (
	defaultNamespace = "/api/v1/namespaces/default/"
	systemApps       = "/apis/apps/v1/namespaces/kube-system/"
)

func newAPIServer(dial func(ctx context.Context, network, address string) (net.Conn, error), admin *tls.Config) apiServer {
	return apiServer{&http.Client{Timeout: time.Minute, Transport: &http.Transport{DialContext: dial, TLSClientConfig: admin}}}
}

// do sends an object in YAML or a patch in JSON. That an object already exists
// is no error, so a request can be repeated.
func (a apiServer) do(ctx context.Context, method, path string, body []byte) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, method, "https://127.0.0.1:6443"+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", "application/yaml")
	if method == http.MethodPatch {
		request.Header.Set("Content-Type", "application/strategic-merge-patch+json")
	}
	response, err := a.client.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(io.LimitReader(response.Body, 8<<20))
	if err == nil && response.StatusCode >= 300 && (method != http.MethodPost || response.StatusCode != http.StatusConflict) {
		err = fmt.Errorf("%s %s: %s: %.400s", method, path, response.Status, bytes.TrimSpace(answer))
	}
	return answer, err
}

func get[T any](ctx context.Context, a apiServer, path string) (object T, err error) {
	answer, err := a.do(ctx, http.MethodGet, path, nil)
	if err == nil {
		err = json.Unmarshal(answer, &object)
	}
	return object, err
}

type list[T any] struct{ Items []T }

type condition struct{ Type, Status, Message string }

// ready returns the Ready condition, and whether it holds.
func ready(conditions []condition) (condition, bool) {
	for _, c := range conditions {
		if c.Type == "Ready" {
			return c, c.Status == "True"
		}
	}
	return condition{}, false
}

type node struct {
	Metadata struct{ Name string }
	Status   struct {
		Conditions []condition
		Addresses  []struct{ Type, Address string }
	}
}

type pod struct {
	Metadata struct{ Name string }
	Status   struct {
		Phase, PodIP, Message string
		Conditions            []condition
		ContainerStatuses     []struct {
			RestartCount int
			State        struct{ Waiting, Terminated containerState }
		}
	}
}

type containerState struct {
	Reason, Message string
	ExitCode        int
}

type event struct {
	Reason, Message string
	Count           int
}

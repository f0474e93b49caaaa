package nova

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nodekiln/nodekiln/internal/base/host"
	"github.com/nodekiln/nodekiln/internal/base/poll"
	"github.com/nodekiln/nodekiln/internal/base/progress"
	"github.com/nodekiln/nodekiln/internal/base/slice"
	"github.com/nodekiln/nodekiln/internal/base/transport"
	"github.com/nodekiln/nodekiln/internal/check/smoke/runner"
	"github.com/nodekiln/nodekiln/internal/client/openstack"
	"github.com/nodekiln/nodekiln/internal/image/artifact"
	"github.com/nodekiln/nodekiln/manifests"
)

var errStopped = errors.New("the server was deleted at the test's end")

// machine is a server.
type machine struct {
	seat
	cluster  *cluster
	id, name string
	baseline string
	life     context.Context
	end      context.CancelCauseFunc
	deleted  sync.Once
	screen   screen

	conditions artifact.Conditions
	guest      atomic.Pointer[runner.Guest] // once it has let us in
	line       atomic.Pointer[connection]   // the latest
	silent     time.Time                    // since when it has had a login prompt, and not answered
}

// noVendorData leaves out the cloud's own scripts, which are not the image's, and may need a way out.
const noVendorData = "vendor_data: {enabled: false}\n"

// timeToBuild leaves room for a hypervisor to fetch and convert a large disk.
const timeToBuild = 30 * time.Minute

func (c *cluster) Add(spec runner.MachineSpec) (runner.Machine, error) {
	m := &machine{seat: c.seats[len(c.machines)], cluster: c, name: spec.Hostname, baseline: spec.From.CPU}
	order := openstack.NewServer{
		Name: spec.Hostname, Image: spec.From.ID, Flavor: c.flavor.ID, Zone: c.config.Zone,
		Metadata: map[string]string{markKey: c.lease.Mark()}, Ports: [1]openstack.ServerPort{{ID: m.port.ID}},
		UserData: slices.Concat(spec.UserData, []byte(noVendorData)), ConfigDrive: !c.hasMetadataService(m.seat),
	}
	server, err := c.nova.CreateServer(c.life, order)
	if err != nil {
		return nil, c.made("a server", err)
	}
	m.id = server.ID
	m.life, m.end = context.WithCancelCause(c.life)
	c.machines = append(c.machines, m)
	progress.Infof(c.life, "booting the server %s (%s) with the flavor %s, to be reached at %s from %s",
		m.name, m.id, c.flavor.Name, m.door, c.route)
	if server, err = m.awaitActive(); err != nil {
		return nil, err
	}
	m.conditions = artifact.Conditions{
		Flavor: c.flavor.Name, Cloud: c.session.Name(), Region: c.session.Region(), Zone: server.Zone,
	}
	go m.watch()
	go m.standInForConsole()
	return m, nil
}

// hasMetadataService asks the first machine, which has a config drive, whether the next can do without one.
func (c *cluster) hasMetadataService(next seat) bool {
	if len(c.machines) == 0 || !next.subnet.DHCP {
		return false
	}
	guest := c.machines[0].guest.Load()
	client := http.Client{Timeout: 30 * time.Second,
		Transport: &http.Transport{DialContext: guest.Dial, DisableKeepAlives: true}}
	err := transport.Retry{Attempts: 2}.Do(c.life, func() error {
		address := "http://" + metadataService.Addr().String() + "/openstack/latest/meta_data.json"
		request, err := transport.NewGet(c.life, address, nil, "nodekiln")
		if err != nil {
			return err
		}
		response, err := client.Do(request)
		if err != nil {
			return transport.Explain(err)
		}
		defer response.Body.Close()
		if response.StatusCode != http.StatusOK {
			return transport.Refusal(response)
		}
		return nil
	})
	if err != nil && c.life.Err() == nil {
		progress.Warnf(c.life, "the first server gets nothing from the metadata service (%v), "+
			"so the next has a config drive too; Cluster API needs configDrive: true on this network", err)
	}
	return err == nil
}

func (m *machine) awaitActive() (server openstack.Server, err error) {
	ctx, cancel := context.WithTimeoutCause(m.life, timeToBuild, fmt.Errorf("gave up after %s", timeToBuild))
	defer cancel()
	err = poll.Until(ctx, lookEvery, func() (err error) {
		switch server, err = m.cluster.nova.Server(ctx, m.id); {
		case err != nil && !gone(server, err):
			return unlessPassing(err)
		case server.Status == "BUILD":
			return errors.New("it is still being built")
		}
		if err := ailment(server, err); err != nil {
			return poll.Permanent(err)
		}
		return nil
	})
	if m.life.Err() != nil {
		return server, context.Cause(m.life)
	}
	return server, trouble("starting the server "+m.name, err)
}

func gone(s openstack.Server, err error) bool {
	return transport.Status(err) == http.StatusNotFound || s.Status == "DELETED" || s.Status == "SOFT_DELETED"
}

// ailment says why a server that Nova has been asked for no longer runs, if that is known.
func ailment(s openstack.Server, err error) error {
	switch {
	case gone(s, err):
		return errors.New("someone has deleted it")
	case err != nil || s.Status == "ACTIVE" || s.Status == "MIGRATING":
		return nil //nolint:nilerr // an answer that was lost says nothing of the server
	case s.Status == "SHUTOFF":
		return errors.New("it is SHUTOFF: someone has stopped it, its host has restarted, or it has powered itself off")
	}
	return fmt.Errorf("it is %s: %s", s.Status,
		cmp.Or(strings.TrimRight(s.Fault.Message, ". \n"), "Nova gives no reason"))
}

// watch follows the console and the server's state. It looks less often once no check waits for a line.
func (m *machine) watch() {
	for looks := 1; m.life.Err() == nil; looks++ {
		m.look(m.life, looks%5 == 0)
		pause := 3 * time.Second
		if m.guest.Load() != nil {
			pause = 15 * time.Second
		}
		_ = host.Sleep(m.life, pause)
	}
}

// look reads the console, and ends a machine that the cloud has failed.
func (m *machine) look(ctx context.Context, atState bool) {
	unseen := m.screen.update(func() (string, error) {
		text, err := m.cluster.nova.Console(ctx, m.id)
		// The image's own guard knows nothing but the baseline, for which Nova has chosen the host.
		if _, lacks, found := strings.Cut(text, "nodekiln: this CPU"); found {
			lacks, _, _ = strings.Cut(lacks, "\n")
			m.end(m.belowBaseline("it" + lacks))
			return "", context.Cause(m.life)
		}
		return text, err
	})
	if atState || gone(openstack.Server{}, unseen) {
		if err := ailment(m.cluster.nova.Server(ctx, m.id)); err != nil {
			m.end(trouble("running the server "+m.name, err))
		}
	}
}

func (m *machine) belowBaseline(lacks string) error {
	traits := manifests.CPU(m.baseline).TraitProperties()
	return fmt.Errorf("the cloud has given the server a CPU below the image's baseline, %s: %.200s\n"+
		"Nova chooses the CPU model by the flavor's traits alone; give a --flavor that requires %s",
		m.baseline, lacks, strings.Join(traits, ", "))
}

// standInForConsole lets the checks go on where the cloud shows none.
func (m *machine) standInForConsole() {
	for host.Sleep(m.life, 15*time.Second) == nil && m.guest.Load() == nil {
		if text, unseen := m.screen.read(); (text == "" || unseen != nil) && m.knock(m.life) == nil {
			fmt.Fprintf(m.Console(), "\n%s\n", runner.NoConsole)
			return
		}
	}
}

func (m *machine) Context() context.Context { return m.life }
func (m *machine) Console() *runner.Console { return &m.screen.console }

func (m *machine) Conditions() artifact.Conditions {
	on := m.conditions
	// A kernel that crashes before any login has said this much.
	if text, _ := m.screen.read(); on.Accelerator == "" && strings.Contains(text, "kernel on bare hardware") {
		on.Accelerator = runner.Emulated
	}
	return on
}

func (m *machine) Stop() {
	m.end(errStopped)
	m.deleted.Do(func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(m.life), timeToDelete)
		defer cancel()
		_ = m.cluster.delete(ctx, thing{kind: servers, id: m.id}) // Close tries again, and tells
	})
}

// surveyScript prints one line for each question.
const surveyScript = `cpu() { sed -n "/^$1/ { s/[^:]*: //p; q }" /proc/cpuinfo; }
printf '%s\n' "$(systemd-detect-virt)" "$(cpu 'model name')" "$(cpu flags)" \
  "$(head -n 1 /var/lib/cloud/instance/datasource)"`

func (m *machine) Meet(ctx context.Context, guest *runner.Guest) (string, error) {
	m.guest.Store(guest)
	out, err := guest.Run(ctx, surveyScript)
	if err != nil {
		return "", err
	}
	source, unfit := m.learn(out)
	if first := m.cluster.machines[0]; unfit == nil && m != first {
		unfit = reaches(ctx, guest, first)
	}
	if unfit != nil {
		m.end(unfit)
	}
	return source, unfit
}

// learn takes the output of surveyScript.
func (m *machine) learn(out string) (source string, unfit error) {
	var answers [4]string
	copy(answers[:], strings.Split(out, "\n"))
	hypervisor, model, flags, datasource := answers[0], answers[1], answers[2], answers[3]
	if hypervisor == "qemu" {
		hypervisor = runner.Emulated
	}
	m.conditions.Accelerator, m.conditions.CPUModel = fmt.Sprintf("%.20s", hypervisor), fmt.Sprintf("%.100s", model)
	if lacks := slice.Without(manifests.CPU(m.baseline).Flags, strings.Fields(flags)); len(lacks) > 0 {
		unfit = m.belowBaseline("it lacks " + strings.Join(lacks, " "))
	}
	if strings.HasPrefix(datasource, "DataSourceConfigDrive") {
		return "the config drive", unfit
	}
	return "the metadata service", unfit
}

// reaches makes sure of the way between two machines. Both have let us in, so no firewall of theirs is in it.
func reaches(ctx context.Context, from *runner.Guest, to *machine) error {
	ctx, cancel := context.WithTimeoutCause(ctx, time.Minute, errors.New("no answer within a minute"))
	defer cancel()
	return trouble("connecting from one server to the other", poll.Until(ctx, lookEvery, func() error {
		conn, err := from.Dial(ctx, "tcp", sshPort(to.address))
		if err == nil {
			conn.Close()
		}
		return err
	}))
}

// patience is how long a machine may be silent once it has a login prompt.
const patience = time.Minute

// DialSSH ends a machine that is well and out of reach, rather than let a check run out.
func (m *machine) DialSSH(ctx context.Context) (net.Conn, error) {
	conn, err := m.dial(ctx)
	if err == nil {
		m.line.Store(conn)
		return conn, nil
	}
	if text, _ := m.screen.read(); m.line.Load() == nil && runner.LoginPrompt.MatchString(text) {
		if m.silent = cmp.Or(m.silent, time.Now()); time.Since(m.silent) > patience {
			if why := m.sight(err).excuse(); why != nil {
				m.end(why)
			}
		}
	}
	// Each try is a login at the jump host, which may limit their rate.
	_ = host.Sleep(ctx, 4*time.Second)
	return nil, err
}

// dial returns once the server has begun its greeting.
func (m *machine) dial(ctx context.Context) (*connection, error) {
	conn, err := m.cluster.route.dial(ctx, m.door)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, 30*time.Second, errors.New("no greeting within 30 seconds"))
	defer cancel()
	keep := context.AfterFunc(ctx, func() { conn.Close() })
	reader := bufio.NewReader(conn)
	if _, err = reader.Peek(1); !keep() {
		return nil, context.Cause(ctx)
	} else if err != nil {
		conn.Close()
		return nil, err
	}
	line := &connection{Conn: conn, reader: reader}
	line.keep = context.AfterFunc(m.life, func() { conn.Close() })
	return line, nil
}

// knock says why no SSH server answers.
func (m *machine) knock(ctx context.Context) error {
	conn, err := m.dial(ctx)
	if err == nil {
		conn.Close()
	}
	return err
}

// connection knows whether it has broken.
type connection struct {
	net.Conn
	reader         io.Reader
	keep           func() bool
	closed, broken atomic.Bool
}

func (c *connection) Read(p []byte) (int, error) {
	n, err := c.reader.Read(p)
	if err != nil && !c.closed.Load() {
		c.broken.Store(true)
	}
	return n, err
}

func (c *connection) Close() error {
	c.closed.Store(true)
	c.keep()
	return c.Conn.Close()
}

# Tries the Service by address and then by name, and logs each attempt as "STEP ok|failed: DETAIL".
apiVersion: v1
kind: Pod
metadata:
  name: <% or .Name "client" %>
spec:
  containers:
    - name: client
      command:
        - /usr/bin/perl
        - -MIO::Socket::INET
        - -e
        - |
          $| = 1;
          $SIG{TERM} = sub { exit };
          my ($address, $name) = ("<% .Address %>", "<% or .Server "server" %>.<% or .Namespace "default" %>.svc.<% or .Domain "cluster.local" %>");
          sub insist {
            my ($step, $try) = @_;
            my $detail;
            until ($detail = eval { $try->() }) { print "$step failed: $@"; sleep 1 }
            print "$step ok: $detail\n";
          }
          insist service => sub {
            my $peer = IO::Socket::INET->new(PeerAddr => $address, PeerPort => 80, Timeout => 3) or die "$address:80: $!\n";
            setsockopt $peer, SOL_SOCKET, SO_RCVTIMEO, pack "l!l!", 30, 0;
            <$peer> =~ /^hello from <% or .Server "server" %>.*\n/ or die "$address:80 gave a wrong answer, or its large packets are lost\n";
            "$address:80 answers from another pod";
          };
          insist dns => sub {
            my $found = inet_ntoa(scalar gethostbyname("$name.") // die "$name does not resolve\n");
            $found eq $address or die "$name is $found, not $address\n";
            "$name is $found";
          };
          sleep;
      env:
        - {name: RES_OPTIONS, value: "timeout:3 attempts:1"}
      <% template "host-programs" . %>
